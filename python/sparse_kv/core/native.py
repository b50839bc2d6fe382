"""Loads the native modules."""

import ctypes
import functools
import importlib
import os
from types import ModuleType

import torch

from sparse_kv import _cpu as cpu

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
