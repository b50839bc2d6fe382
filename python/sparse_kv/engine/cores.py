"""Dividing a machine's cores among its ranks."""

import os
from pathlib import Path

import torch

from sparse_kv.core.native import cpu


class Cores:
    """The cores and torch threads that this thread had, to restore them."""

    def __init__(self) -> None:
        self._threads, self._cpus = torch.get_num_threads(), os.sched_getaffinity(0)

    def restore(self) -> None:
        os.sched_setaffinity(0, self._cpus)
        torch.set_num_threads(self._threads)


def take_share(rank: int, ranks: int) -> None:
    """Keeps this process to its share of the cores. Pools place threads from the first core that they may use."""
    torch.set_num_threads(max(1, min(torch.get_num_threads(), cpu.usable_cores() // ranks)))
    cpus = sorted(os.sched_getaffinity(0), key=_place)
    if len(cpus) >= ranks:
        os.sched_setaffinity(0, cpus[rank * len(cpus) // ranks : (rank + 1) * len(cpus) // ranks])


def _place(number: int) -> tuple[int, ...]:
    """Sorts a core's hardware threads together, and a socket's cores."""
    folder = Path(f"/sys/devices/system/cpu/cpu{number}/topology")
    try:
        return (*(int((folder / name).read_text()) for name in ("physical_package_id", "core_id")), number)
    except (OSError, ValueError):
        return (0, number, number)
