"""The limit on BLAS threads, in nested and concurrent fits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from bayes_tobitgam.utils.resources import limit_blas_threads


def get_blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def two_blas_threads():
    """Set the count from a thread that then exits, so that no live thread controls OpenBLAS."""
    with ThreadPoolExecutor(1) as executor:
        limiter = executor.submit(threadpool_limits, 2, "blas").result()
    yield
    with ThreadPoolExecutor(1) as executor:
        executor.submit(limiter.restore_original_limits).result()


def test_nested_limits_restore_the_thread_count():
    with threadpool_limits(2, "blas"):
        with limit_blas_threads():
            with limit_blas_threads():
                assert get_blas_threads() == {1}
            assert get_blas_threads() == {1}
        assert get_blas_threads() == {2}


@pytest.mark.usefixtures("two_blas_threads")
@pytest.mark.parametrize("exit_order", [(0, 1), (1, 0)])
def test_concurrent_limits_restore_the_thread_count(exit_order):
    limits = [limit_blas_threads(), limit_blas_threads()]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        executors = [first, second]
        for executor, limit in zip(executors, limits, strict=True):
            executor.submit(limit.__enter__).result()
        assert get_blas_threads() == {1}
        for index in exit_order:
            executors[index].submit(limits[index].__exit__, None, None, None).result()
        assert get_blas_threads() == {2}
