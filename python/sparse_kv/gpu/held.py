"""What a sequence keeps on a GPU, on its way to or from a saved file.

It is made from keys that were not yet quantized, so a loaded cache continues exactly only if it is saved too.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.store import Store
from sparse_kv.gpu.resident import Resident


class Held(NamedTuple):
    """One layer's share, on any device. Rows are [tokens, 2, kv_heads, head_dim]."""

    length: int
    sink: torch.Tensor
    recent: torch.Tensor  # they end at `length`
    sketch: torch.Tensor  # bytes [tiles, kv_heads, tile]; it may cover more or fewer tokens than `length`

    @classmethod
    def of(cls, store: Store, resident: Resident, layer: int) -> "Held":
        length, recent_begin, sink_end, sketched = resident.progress[layer].tolist()
        rows = resident.rows[layer].transpose(0, 1)
        sketch = resident.sketches.get(layer, rows.new_empty(0, dtype=torch.uint8))
        recent = rows[resident.ring_slots(recent_begin, length)]
        return cls(length, rows[:sink_end], recent, sketch[: store.tile_index(sketched)])

    def truncate(self, length: int) -> "Held":
        length = min(length, self.length)
        recent = self.recent[: max(0, len(self.recent) - (self.length - length))]
        return Held(length, self.sink[:length], recent, self.sketch)

    def install(
        self,
        store: Store,
        resident: Resident,
        layer: int,
        dtype: torch.dtype,
        stored: Callable[[int, int], Iterable[torch.Tensor]],
    ) -> None:
        """The CPU attends the rows that are missing. A missing sketch is made from the `stored` pieces."""
        resident.reserve(layer, self.length, dtype)
        rows = resident.rows[layer].transpose(0, 1)
        begin = self.length - min(len(self.recent), len(rows) - cpu.SINK_TOKENS)
        rows[: len(self.sink)] = self.sink.to(rows)
        rows[resident.ring_slots(begin, self.length)] = self.recent[len(self.recent) - (self.length - begin) :].to(rows)
        tiles = min(len(self.sketch), store.tile_index(self.length)) if layer in resident.sketches else 0
        if tiles:
            resident.sketches[layer][:tiles] = self.sketch[:tiles]
        block, tile = divmod(tiles, store.tile_index(store.options.block_size))
        sketched = block * store.options.block_size + tile * cpu.TILE
        resident.progress[layer] = torch.tensor([self.length, begin, len(self.sink), sketched], dtype=torch.int32)
        resident.write(layer, self.length, rows[:0, 0], rows[:0, 1], stored)
