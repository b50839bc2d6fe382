"""The thread pool, and how it shares the cores with torch."""

import os

import torch

from sparse_kv.core import checks, native
from sparse_kv.core.native import cpu

_PROCESS = os.getpid()


def new_pool(name: str, threads: int | None, *, beside_gpu: bool = False) -> cpu.Pool:
    """Makes a pool of at most the usable CPUs, since more threads would only stall the others.

    The default is a thread per core, and no more than torch has. Beside a GPU, a CPU is left for the calling thread.
    """
    cpus = cpu.usable_cpus()
    if threads is not None:
        return cpu.Pool(min(checks.integer(name, threads, 1), cpus))
    return cpu.Pool(max(1, min(torch.get_num_threads(), cpu.usable_cores(), cpus - beside_gpu)))


def run(pool: cpu.Pool, task: cpu.Task) -> None:
    """Runs a task now, after those queued, on torch's threads if torch has enough."""
    borrow = pool.threads <= torch.get_num_threads() and os.getpid() == _PROCESS  # a fork has lost torch's
    pool.run(task, native.torch_openmp() if borrow else 0)
