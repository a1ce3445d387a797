"""Limits on the memory of one result, and on the number of BLAS threads."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from ..exceptions import TobitGAMError

MAX_RESULT_ELEMENTS = 250_000_000  # 2 GB in double precision.
_GIGABYTES_PER_ELEMENT = 8e-9

# The controller is cached, since finding the loaded libraries takes longer than a small fit.
_get_threadpool_controller = cache(ThreadpoolController)
_thread_limit_lock = threading.Lock()


def check_memory_limit(
    row_count: int, column_count: int, remedy: str = "Request fewer rows or draws at a time."
) -> None:
    """Raise `TobitGAMError` with `remedy` if an array of this shape exceeds the memory limit."""
    if row_count * column_count > MAX_RESULT_ELEMENTS:
        raise TobitGAMError(
            f"This would take {_GIGABYTES_PER_ELEMENT * row_count * column_count:,.1f} GB; the "
            f"limit is {_GIGABYTES_PER_ELEMENT * MAX_RESULT_ELEMENTS:g} GB. {remedy}"
        )


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, unless a nested or concurrent call already holds the limit.

    On matrices as narrow as this package's, further threads only busy-wait.

    The thread that sets the limit also restores it: threadpoolctl 3.8 ignores any other thread's
    request to OpenBLAS, and MKL's limit is thread-local. A concurrent call never saves the
    thread count, since it would save 1.
    """
    with ExitStack() as stack:
        if _thread_limit_lock.acquire(blocking=False):
            stack.callback(_thread_limit_lock.release)
            stack.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        yield
