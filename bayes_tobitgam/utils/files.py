"""Atomic replacement of files."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replace_file_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block succeeds."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a directory. Pass the path of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The directory {target.parent} does not exist. Create it first.")
    # An ordinary file in the target's directory inherits that directory's default permissions.
    temporary_path = target.with_name(f".saving-{secrets.token_hex(8)}")
    try:
        temporary_path.touch(exist_ok=False)
        if target.exists():
            _require_writable(target)
            _copy_permissions(target, temporary_path)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary_path)):
            raise
        # Report the user's path, and not the temporary one.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _require_writable(target: Path) -> None:
    """Raise `PermissionError` unless `target` is a writable file.

    A rename needs only permission on the directory, so it would replace a read-only file.
    """
    if not (target.is_file() and target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "The file is read-only, so it was not replaced")


def _copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the mode of `source` and, if permitted, its group."""
    if hasattr(os, "chown"):
        with suppress(OSError):  # Only a member of a group may assign a file to it.
            os.chown(destination, -1, source.stat().st_gid)
    shutil.copymode(source, destination)
