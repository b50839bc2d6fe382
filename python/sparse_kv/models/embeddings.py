"""Keeping a model's embedding tables in host memory. A GPU reads a token's row over the bus, in a graph too."""

import collections
import contextlib
from types import SimpleNamespace
from typing import Any

import torch

from sparse_kv.core import memory

MIN_BYTES = 256 << 20  # a smaller table stays on the GPU


def move_tables_to_host(model: Any) -> None:
    """Moves each large table that no other module shares."""
    uses = collections.Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and uses[id(module.weight)] == 1:
            move_to_host(module.weight)


def move_to_host(weight: Any) -> None:
    """Moves a table's rows, if the system lets that much be pinned. To torch it is still on the GPU."""
    field = "stored" if hasattr(weight, "stored") else "data"
    rows = getattr(weight, field)
    if rows.is_cuda and rows.nbytes >= MIN_BYTES and not hasattr(weight, "_on_host"):
        with contextlib.suppress(MemoryError):
            pinned = memory.pinned([rows.nbytes], torch.uint8, needed=False)
            interface = {"data": (pinned.data_ptr(), False), "shape": (len(pinned),), "typestr": "|u1", "version": 2}
            mapped = SimpleNamespace(pinned=pinned, __cuda_array_interface__=interface)  # as if it were a GPU's memory
            setattr(weight, field, torch.as_tensor(mapped).view(rows.dtype).view(rows.shape).copy_(rows))
            weight._on_host = True
