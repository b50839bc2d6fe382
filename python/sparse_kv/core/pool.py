"""The thread pool, and how it shares the cores with torch."""

import torch

from sparse_kv.core import checks, native
from sparse_kv.core.native import cpu


def new_pool(name: str, threads: int | None, *, beside_gpu: bool = False) -> cpu.Pool:
    """Never more threads than usable cores: the extra ones would only stall the others.

    By default, on the CPU it has as many as torch. Beside a GPU it leaves a core to the thread that drives it.
    """
    cores = cpu.usable_cpus()
    if threads is not None:
        return cpu.Pool(min(checks.integer(name, threads, 1), cores))
    return cpu.Pool(max(1, min(torch.get_num_threads(), cores - beside_gpu)))


def run(pool: cpu.Pool, task: cpu.Task) -> None:
    """Runs a task now, after those queued. It borrows torch's threads where there are enough of them."""
    pool.run(task, native.torch_openmp() if pool.threads <= torch.get_num_threads() else 0)
