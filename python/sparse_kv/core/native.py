"""Loads the native modules."""

import contextlib
import ctypes
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from sparse_kv import _cpu as cpu

DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # in the order of the C++ formats
_PROCESS = os.getpid()
Listener = Callable[[Callable[..., None], tuple[Any, ...]], None]
_listener = ContextVar[Listener | None]("listener", default=None)

if forced := os.environ.get("SPARSE_KV_ISA"):
    cpu.use_isa(forced.lower())


@functools.cache
def cuda() -> ModuleType:
    """Loads the CUDA module, which a build without nvcc lacks."""
    try:
        return importlib.import_module("sparse_kv._cuda")
    except ImportError as error:
        raise RuntimeError("this build of sparse_kv has no CUDA support; reinstall it with nvcc on the PATH") from error


@functools.cache
def torch_openmp() -> int:
    """Returns the address of GOMP_parallel in the OpenMP runtime that torch uses, or 0 if torch uses none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (ctypes.cast(function, ctypes.c_void_p).value or 0) if function else 0


def torch_threads() -> tuple[int, int]:
    """Returns that address, or 0 in a fork, which has lost torch's threads, and their number."""
    return torch_openmp() if os.getpid() == _PROCESS else 0, torch.get_num_threads()


def describe(rows: torch.Tensor) -> tuple[int, ...]:
    """Describes a [rows, heads, head_dim] tensor for a GPU's kernels: csrc/cuda/tensor.h."""
    return rows.data_ptr(), DTYPES.index(rows.dtype), *rows.stride()


def describe_floats(rows: torch.Tensor) -> tuple[int, ...]:
    """Describes a float32 [rows, heads, head_dim] tensor with contiguous heads for the CPU: csrc/model/prefill.h."""
    return rows.data_ptr(), *rows.stride()[:2], *rows.shape[:2]


def launch(name: str, like: torch.Tensor, *args: Any) -> None:
    """Calls a native function of a tensor's device: on its current stream, or on torch's threads."""
    if not like.is_cuda:
        function = getattr(cpu, name)
        if listener := _listener.get():
            listener(function, args)
        return function(torch_threads(), *args)
    with torch.cuda.device(index := like.get_device()):  # both are several times quicker with a number
        getattr(cuda(), name)(torch.cuda.current_stream(index).cuda_stream, *args)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Gives the listener each of this thread's launches on the CPU: a function, and its arguments after the threads."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def listened_to() -> bool:
    return _listener.get() is not None
