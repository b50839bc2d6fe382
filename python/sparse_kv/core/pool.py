"""The thread pool, and how it shares the cores with torch."""

import contextlib
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import torch

from sparse_kv.core import checks, native
from sparse_kv.core.native import cpu

# How often other programs' use of the CPUs is sampled. The kernel counts it in hundredths of a second.
LOAD_SECONDS = 0.25
_crowded = ContextVar("crowded", default=False)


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
    pool.run(task, openmp if pool.threads <= threads or _crowded.get() else 0)


class FreeCpus:
    """Follows how many of this process's CPUs other programs leave free.

    A decode step is hundreds of short parallel loops. Each waits for every thread, so one that has to share its CPU
    makes the step slower than it is with one thread fewer.
    """

    def __init__(self) -> None:
        self._cpus = os.sched_getaffinity(0)
        self._free, self._sampled_at, self._others = len(self._cpus), time.monotonic(), others_seconds(self._cpus)

    def count(self) -> int:
        if (elapsed := time.monotonic() - self._sampled_at) >= LOAD_SECONDS:
            before, self._others = self._others, others_seconds(self._cpus)
            self._free = max(1, len(self._cpus) - max(0, round((self._others - before) / elapsed)))
            self._sampled_at += elapsed
        return self._free

    @contextlib.contextmanager
    def only(self) -> Iterator[None]:
        """Runs loops on no more threads than there are free CPUs. Work is divided as before, so no result changes."""
        if (free := self.count()) >= (usual := torch.get_num_threads()):
            yield
            return
        token = _crowded.set(True)
        try:
            torch.set_num_threads(free)
            yield
        finally:
            torch.set_num_threads(usual)
            _crowded.reset(token)


def others_seconds(cpus: set[int]) -> float:
    """Returns the time for which these CPUs have run other processes, from some fixed start."""
    names, rows = {f"cpu{number}" for number in cpus}, map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(each) for row in rows if row and row[0] in names for each in row[1:4])  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
