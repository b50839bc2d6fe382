"""The thread pool, and how it shares the cores with torch."""

import os

import torch

from sparse_kv.core import checks, native
from sparse_kv.core.native import cpu

_PROCESS = os.getpid()


def new_pool(name: str, threads: int | None, *, beside_gpu: bool = False) -> cpu.Pool:
    """Never more threads than usable CPUs: the extra ones would only stall the others.

    By default it has one per core, and no more than torch. Beside a GPU it leaves a CPU to the thread that drives it.
    """
    cpus = cpu.usable_cpus()
    if threads is not None:
        return cpu.Pool(min(checks.integer(name, threads, 1), cpus))
    return cpu.Pool(max(1, min(torch.get_num_threads(), cpu.usable_cores(), cpus - beside_gpu)))


def run(pool: cpu.Pool, task: cpu.Task) -> None:
    """Runs a task now, after those queued. It borrows torch's threads where there are enough of them."""
    borrow = pool.threads <= torch.get_num_threads() and os.getpid() == _PROCESS  # they do not survive a fork
    pool.run(task, native.torch_openmp() if borrow else 0)
