"""Running out of memory: refusing early, and saying how much was needed."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
import resource
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ParamSpec, Protocol, TypeVar

import numpy as np
import torch

from sparse_kv.core.native import cpu

# Asking the system takes as long as a decode step of a small model, so less than this goes unasked.
MIN_CHECKED = 32 << 20
# A GPU's driver loads a kernel at its first launch, outside torch's count.
LATER_KERNELS = 64 << 20
# With one of these, the user has set up torch's allocator.
ALLOCATOR_VARIABLES = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}

# A HostCopier takes this much at a time, for tensors of at least that size.
SLAB_BYTES, MIN_SLAB_TENSOR = 32 << 20, 1 << 20

# By GPU: torch's own fraction, and those of the engines, which may close in any order.
_gpu_limits: dict[torch.device, list[float]] = {}

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class GpuMemoryError(MemoryError, torch.OutOfMemoryError):
    """The GPU is out of memory. This is also torch's own error, which callers catch to retry with a smaller batch."""


def require(size: int, what: str) -> None:
    """Raises MemoryError if `size` more bytes do not fit. Overcommit would kill the process instead."""
    if size >= MIN_CHECKED and size > (available := cpu.available_memory()):
        raise MemoryError(
            f"{what} needs {size >> 20:,} MiB more host memory, and {available >> 20:,} MiB are available"
        )


def address_space() -> int | None:
    """Returns the bytes of address space that `ulimit -v` leaves, or None if there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    return limit - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


@contextlib.contextmanager
def gpu_limit(device: torch.device, size: int) -> Iterator[None]:
    """Has torch raise where the card would hold more than `size` bytes in all. WSL2 would spill to the host instead.

    Meanwhile the allocator avoids fragments, which would take hundreds of MiB of that. Load the weights first: the gaps
    that loading leaves in an expandable segment cannot be given back.
    """
    free, total = torch.cuda.mem_get_info(device)
    limits = _gpu_limits.setdefault(device, [])
    if len(limits) < 2:
        limits[:] = [torch.cuda.get_per_process_memory_fraction(device)]
    limits.append(own := (size - (total - free - torch.cuda.memory_reserved(device)) - LATER_KERNELS) / total)
    try:
        _apply_limits(device)
        yield
    finally:
        limits.remove(own)
        _apply_limits(device)


def _apply_limits(device: torch.device) -> None:
    torch.cuda.set_per_process_memory_fraction(min(_gpu_limits[device]), device)
    if not os.environ.keys() & ALLOCATOR_VARIABLES:
        # WSL2's drivers before R615 can fail to map an expandable segment.
        compact = "max_split_size_mb:64" if "microsoft" in platform.release() else "expandable_segments:True"
        held = any(len(limits) > 1 for limits in _gpu_limits.values())
        torch._C._accelerator_setAllocatorSettings(compact if held else "expandable_segments:False")


class Unpinnable(Protocol):
    """Something that pins host memory only to be faster."""

    def unpin(self) -> bool:
        """Gives it back, and returns whether there was any."""


# Some systems, such as WSL2, cap all pinned memory together.
unpinnable = weakref.WeakSet[Unpinnable]()


def pinned(size: Sequence[int], dtype: torch.dtype, *, needed: bool = True) -> torch.Tensor:
    """Allocates host memory that a GPU can access. If it is `needed`, what is pinned only for speed makes way."""
    try:
        return torch.empty(tuple(size), dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
    if needed and any(each.unpin() for each in list(unpinnable)):
        return pinned(size, dtype)
    raise MemoryError(f"{math.prod(size) * dtype.itemsize:,} more bytes of pinned host memory were refused")


def staging(size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocates host memory for a copy to a GPU. It is pinned if possible, which only makes that faster."""
    try:
        return pinned(size, dtype, needed=False)
    except MemoryError:
        return torch.empty(tuple(size), dtype=dtype, device="cpu")


class HostCopier:
    """Copies tensors that will be freed together to host memory.

    Touching fresh pages takes longer than the copy. NumPy asks for huge ones, so large tensors share its arrays.
    """

    def __init__(self) -> None:
        self._room = torch.empty(0)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.nbytes < MIN_SLAB_TENSOR:
            return x.to("cpu", copy=True)
        if len(self._room) < x.nbytes:
            self._room = torch.from_numpy(np.empty(max(SLAB_BYTES, x.nbytes), np.uint8))
        own, self._room = self._room[: x.nbytes], self._room[x.nbytes + -x.nbytes % 64 :]
        return own.view(x.dtype).view(x.shape).copy_(x.detach())


def reported(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Turns torch's allocation failures, which are RuntimeErrors, into MemoryErrors."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except MemoryError:
            raise
        except torch.OutOfMemoryError as error:
            raise GpuMemoryError(str(error)) from None
        except RuntimeError as error:
            if found := re.search(r"can't allocate memory: you tried to allocate (\d+) bytes", str(error)):
                raise MemoryError(f"a tensor of {int(found[1]):,} bytes does not fit in host memory") from None
            raise

    return wrapper


def trim_heap() -> None:
    """Gives freed memory back to the system. glibc keeps what lies between live blocks: gigabytes, as weights load."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
