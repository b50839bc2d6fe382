"""Sharing a GPU's spare memory among sequences, as hot rows beyond their usual number."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from sparse_kv.core import native
from sparse_kv.core.store import BlockStore

# What "auto" leaves free, for a prefill's activations and for whatever else the process does.
MARGIN_BYTES, MARGIN_SHARE = 1e9, 0.05
# Growing the hot rows empties them, so a sequence that fits gets room to grow into.
HEADROOM = 1.25


class HotBudget:
    """Gives each sequence a share of the spare bytes that is in proportion to its length, up to its whole cache."""

    def __init__(self, store: BlockStore, device: torch.device, usual_bytes: Callable[[torch.dtype, int], int]) -> None:
        """`usual_bytes` gives what a sequence of some length takes without any more hot rows."""
        limit = store.options.gpu_cache_gb
        self._limit = _spare_bytes(device) if isinstance(limit, str) else limit * 1e9
        self._row_bytes = store.shape.layers * store.shape.kv_heads * (8 + native.cuda().hot_row_bytes(store.layout))
        self._usual_bytes = usual_bytes
        self._sizes = weakref.WeakKeyDictionary[Any, tuple[int, int]]()  # each state's length and usual bytes

    def update(self, state: Any, length: int, dtype: torch.dtype) -> None:
        """Sets every state's `extra_rows` for one's new length. Others that hold more than theirs give them up."""
        if self._sizes.get(state, (-1,))[0] == length:
            return
        self._sizes[state] = (length, self._usual_bytes(dtype, length))
        tokens, usual = map(sum, zip(*self._sizes.values(), strict=True))
        share = max(0.0, self._limit - usual) / self._row_bytes / max(1, tokens)
        for each, (own, _) in self._sizes.items():
            each.limit_extra_rows(int(min(share, 2 * HEADROOM) * own))


def _spare_bytes(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    usable = min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    return usable - MARGIN_BYTES - MARGIN_SHARE * allowed
