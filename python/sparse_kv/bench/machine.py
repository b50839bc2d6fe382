"""Facts about this machine and this build."""

import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from sparse_kv.core import native
from sparse_kv.core.devices import gpu_problem
from sparse_kv.core.native import cpu
from sparse_kv.core.pool import new_pool


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def cuda_state() -> str:
    try:
        native.cuda()
    except RuntimeError:
        return "not built (no nvcc at install time)"
    if not torch.cuda.is_available():
        return "built, but torch finds no GPU"
    return ", ".join(gpu_problem(i) or torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count()))


def describe() -> dict[str, str | int]:
    return {
        "torch": torch.__version__,
        "transformers": importlib.metadata.version("transformers"),
        "cpu": cpu_name(),
        "kernel": cpu.active_isa(),
        "kernels available": ", ".join(cpu.available_isas()),
        "threads": new_pool("threads", None).threads,
        "free memory": f"{cpu.available_memory() / 1e9:.1f} GB",
        "cuda": cuda_state(),
    }
