"""Which device a model runs on."""

import logging
from typing import Any

import torch

from sparse_kv.core import checks, native

logger = logging.getLogger("sparse_kv")

MIN_CAPABILITY = (8, 0)


def gpu_problem(index: int) -> str | None:
    """Says why a GPU that torch can use cannot run our kernels, and what to do."""
    try:
        native.cuda()
    except RuntimeError as error:
        return str(error)
    if (capability := torch.cuda.get_device_capability(index)) < MIN_CAPABILITY:
        has, needs = (".".join(map(str, each)) for each in (capability, MIN_CAPABILITY))
        return f"{torch.cuda.get_device_name(index)} has compute capability {has}, and sparse_kv needs {needs} or more"
    return None


def choose_device(given: Any) -> torch.device:
    """Checks a device. None is the GPU if there is one that works, and otherwise the CPU."""
    device = checks.device("device", ("cuda" if torch.cuda.is_available() else "cpu") if given is None else given)
    if device.type == "cpu" or (problem := gpu_problem(device.index)) is None:
        return device
    if given is not None:
        raise RuntimeError(f"device is '{device}', and {problem}")
    logger.warning("The CPU is used, and not the GPU: %s.", problem)
    return checks.CPU
