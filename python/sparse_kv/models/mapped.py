"""Weights that are views of a mapped checkpoint, as transformers leaves those that it need not convert or move."""

import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def copy_from_files(model: torch.nn.Module) -> None:
    """Gives each such weight memory of its own, one at a time, so that the model is never held twice.

    A view would change when its file is overwritten, or kill the process with SIGBUS.
    """
    files = _mapped_files()
    for weight in [*model.parameters(), *model.buffers()]:
        for tensor in _held_by(weight, set()):
            if _lies_in(tensor, files):
                view, tensor.data = tensor.data, tensor.data.clone()
                _drop_pages(view)


def release(weight: torch.Tensor) -> None:
    """Gives such a weight's pages back, which would count as ours until the file's last tensor has gone."""
    if _lies_in(weight, _mapped_files()):
        _drop_pages(weight)


def _held_by(holder: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """Yields a weight, and the tensors in its attributes: packed rows, a rank's shard, or another library's scales."""
    if id(holder) in seen or isinstance(holder, torch.nn.Module | type):
        return
    seen.add(id(holder))
    if isinstance(holder, torch.Tensor) and type(holder).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        yield holder
    for each in [getattr(holder, "_local_tensor", None), *getattr(holder, "__dict__", {}).values()]:
        yield from _held_by(each, seen)


def _mapped_files() -> list[range]:
    """Returns the addresses at which this process has mapped files privately."""
    lines = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    spans = (fields[0].split(b"-") for fields in lines if fields[1].endswith(b"p") and int(fields[4]))
    return [range(int(begin, 16), int(end, 16)) for begin, end in spans]


def _lies_in(tensor: torch.Tensor, files: list[range]) -> bool:
    address = tensor.data_ptr() if tensor.is_cpu else 0
    return any(address in each for each in files)


def _drop_pages(view: torch.Tensor) -> None:
    """Unmaps a view's whole pages. They stay in the system's cache, from which another use would map them again."""
    begin = view.data_ptr() + -view.data_ptr() % mmap.PAGESIZE
    size = max(0, view.data_ptr() + view.nbytes - begin) // mmap.PAGESIZE * mmap.PAGESIZE
    if view.is_contiguous():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(begin), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
