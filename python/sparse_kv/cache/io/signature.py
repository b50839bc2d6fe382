"""Telling a saved cache from other files by its first bytes."""

import os


def is_saved_cache(path: str) -> bool:
    """Whether a file starts like one. A pipe is not looked at, since that would use it up."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return starts_like_saved_cache(file.read(10))


def starts_like_saved_cache(data: bytes) -> bool:
    return data[4:10] == b'\0\0\0\0{"'
