"""Replacing a file all at once, so that a kill or a full disk leaves the earlier one whole."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from typing import BinaryIO


def check_target(path: str, size: int = 0) -> None:
    """Refuses at once what writing `size` bytes to `path` would refuse in the end."""
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if os.path.isdir(target) or path.endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError(errno.EINVAL, "Not a regular file", path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "No such folder", os.path.dirname(path))
    if not os.access(folder, os.W_OK) or (os.path.exists(target) and not os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    disk = os.statvfs(folder)
    if disk.f_blocks and size > (free := disk.f_bfree * disk.f_frsize):  # some file systems report no size
        raise OSError(errno.ENOSPC, f"The file needs {size:,} bytes, and the disk has {free:,} free", path)


@contextlib.contextmanager
def replacing(path: str, size: int, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, and its permissions, once it is wholly on the disk."""
    check_target(path, size)
    parent, name = os.path.split(os.path.realpath(path))
    draft = f".{secrets.token_hex(8)}.partial"
    folder = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        descriptor, named = _open_draft(folder, draft, mode)
        with open(descriptor, "wb") as file:
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, stat.S_IMODE(os.stat(name, dir_fd=folder).st_mode))
            yield file
            file.flush()
            os.fsync(descriptor)
            if not named:
                os.link(f"/proc/self/fd/{descriptor}", draft, dst_dir_fd=folder)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            os.fsync(folder)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        os.close(folder)


def _open_draft(folder: int, name: str, mode: int) -> tuple[int, bool]:
    """Opens the new file, without a name where the system allows: then even a kill leaves nothing behind."""
    if os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=folder), False
    return os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode, dir_fd=folder), True
