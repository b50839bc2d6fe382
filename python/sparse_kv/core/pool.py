"""The thread pool, and how it shares the cores with torch."""

import torch

from sparse_kv.core import checks, native
from sparse_kv.core.native import cpu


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
    openmp, threads = native.torch_threads()
    pool.run(task, openmp if pool.threads <= threads else 0)
