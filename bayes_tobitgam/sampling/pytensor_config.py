"""A compilation directory for PyTensor, whose import fails if the home directory is read-only."""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import suppress


def ensure_pytensor_compiledir() -> None:
    """Set a temporary `base_compiledir` if the default is not writable and the user set none.

    Call it before importing PyMC, since PyTensor reads `PYTENSOR_FLAGS` once, on import.
    """
    if "pytensor" in sys.modules:
        return
    flags = os.environ.get("PYTENSOR_FLAGS", "")
    if "compiledir" in flags or "PYTENSORRC" in os.environ or _is_default_compiledir_writable():
        return
    with suppress(OSError):  # Fitting works even if there is no temporary directory either.
        directory = tempfile.mkdtemp(prefix="pytensor-")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        compiledir_flag = f"base_compiledir={_quote_flag(directory)}"
        os.environ["PYTENSOR_FLAGS"] = f"{compiledir_flag},{flags}".rstrip(",")


def _quote_flag(value: str) -> str:
    """Return `value` quoted for PyTensor's POSIX lexer. `shlex.quote` leaves commas unquoted."""
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


def _is_default_compiledir_writable() -> bool:
    """Return whether PyTensor can write to its default directory, or create it."""
    home = os.environ.get("LOCALAPPDATA") or os.path.expanduser("~")  # The first is for Windows.
    compiledir = os.path.join(home, ".pytensor")
    try:
        tempfile.TemporaryFile(dir=compiledir if os.path.exists(compiledir) else home).close()
    except OSError:
        return False
    return True
