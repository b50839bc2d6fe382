"""Which device a model runs on, and why a GPU cannot be used."""

import ctypes
import logging
from typing import Any

import torch

from sparse_kv.core import checks, native

logger = logging.getLogger("sparse_kv")

MIN_CAPABILITY = (8, 0)


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the installed driver supports, or None if there is no driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def _driver_problem(what: str, major: int) -> str | None:
    """A driver runs code of any minor version of its own major one."""
    if (driver := driver_version()) is None or driver[0] >= major:
        return None
    return (
        f"the NVIDIA driver supports CUDA {driver[0]}.{driver[1]}, and {what} was built for CUDA {major}; update the "
        f"driver, or install a build of {what} for CUDA {driver[0]}"
    )


def torch_problem() -> str | None:
    """Says why torch finds no GPU, if its driver is the cause."""
    return _driver_problem("torch", int(torch.version.cuda.partition(".")[0])) if torch.version.cuda else None


def gpu_problem(index: int) -> str | None:
    """Says why a GPU that torch can use cannot run our kernels, and what to do."""
    try:
        module = native.cuda()
    except RuntimeError as error:
        return str(error)
    name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    has, needs = (".".join(map(str, each)) for each in (capability, MIN_CAPABILITY))
    if capability < MIN_CAPABILITY:
        return f"{name} has compute capability {has}, and sparse_kv needs {needs} or more"
    if problem := _driver_problem("sparse_kv", module.runtime_version() // 1000):
        return problem
    if reason := _kernel_problem(index):
        return f"this build cannot run on {name} ({reason}); reinstall it with CUDAARCHS={has.replace('.', '')}"
    return None


def _kernel_problem(index: int) -> str:
    with torch.cuda.device(index):
        return str(native.cuda().kernel_problem())


def choose_device(given: Any) -> torch.device:
    """Checks a device. None is the GPU if there is one that works, and otherwise the CPU."""
    if (given is None or str(given).startswith("cuda")) and not torch.cuda.is_available():
        device, problem = checks.CPU, torch_problem()
        if problem is None:
            return checks.device("device", given or "cpu")
    else:
        device = checks.device("device", "cuda" if given is None else given)
        if device.type == "cpu" or (problem := gpu_problem(device.index)) is None:
            return device
    if given is not None:
        raise RuntimeError(f"device is '{given}', and {problem}")
    logger.warning("The CPU is used, and not the GPU: %s.", problem)
    return checks.CPU
