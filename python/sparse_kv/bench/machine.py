"""Facts about this machine and this build."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import torch

from sparse_kv.core import native
from sparse_kv.core.devices import driver_version, gpu_problem, torch_problem
from sparse_kv.core.native import cpu
from sparse_kv.core.pool import new_pool
from sparse_kv.gpu.decoder import WATCHDOG_SECONDS


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def cuda_state() -> str:
    try:
        native.cuda()
    except RuntimeError:
        return "not built (no nvcc at install time)"
    if not torch.cuda.is_available():
        return f"built, but {torch_problem() or 'torch finds no GPU'}"
    return ", ".join(gpu_problem(i) or torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count()))


def limits() -> dict[str, str]:
    """What this machine may not allow, and what sparse_kv does about that."""
    total, driver = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), driver_version()
    found = {
        "memory": f"{total / 1e9:.1f} GB in all; the free memory is within any container's limit",
        "driver": "none" if driver is None else f"for CUDA {driver[0]}.{driver[1]}",
    }
    if driver is not None and not torch.version.cuda:
        found["driver"] += ", but this torch is a build for the CPU; install one with CUDA"
    if "microsoft" in platform.release().lower():
        found["WSL2"] = "pinned memory is capped. Past the cap, prompts are read slower."
    for index in (i for i in range(torch.cuda.device_count()) if torch.cuda.is_available() and not gpu_problem(i)):
        free, size = torch.cuda.mem_get_info(index)
        watchdog = f"a display's watchdog, so steps wait at most {WATCHDOG_SECONDS} s for the CPU"
        found[f"cuda:{index}"] = (
            f"compute capability {'.'.join(map(str, torch.cuda.get_device_capability(index)))}, {free / 1e9:.1f} of "
            f"{size / 1e9:.1f} GB free, {watchdog if native.cuda().has_watchdog(index) else 'no watchdog'}"
        )
    return found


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
