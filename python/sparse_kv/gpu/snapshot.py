"""Snapshots of GPU state. The state comes from unquantized keys, so a loaded cache needs one to continue exactly."""

from typing import NamedTuple

import torch

from sparse_kv.core.native import cpu
from sparse_kv.gpu import streams
from sparse_kv.gpu.state import GpuSequenceState, Stored


class GpuStateSnapshot(NamedTuple):
    """One layer's GPU state, on any device. Rows are [tokens, 2, kv_heads, head_dim]."""

    length: int
    sink: torch.Tensor
    recent: torch.Tensor  # they end at `length`
    sketch: torch.Tensor  # bytes [tiles, kv_heads, tile]; it may cover more or fewer tokens than `length`

    @classmethod
    def of(cls, state: GpuSequenceState, layer: int) -> "GpuStateSnapshot":
        length, recent_begin, sink_end, sketched = state.progress[layer].tolist()
        rows = state.ring.rows[layer].transpose(0, 1)
        sketch = state.sketch.tiles.get(layer, rows.new_empty(0, dtype=torch.uint8))
        recent = rows[state.ring.places(recent_begin, length)]
        return cls(length, rows[:sink_end], recent, sketch[: state.store.tile_index(sketched)])

    def truncate(self, length: int) -> "GpuStateSnapshot":
        length = min(length, self.length)
        recent = self.recent[: max(0, len(self.recent) - (self.length - length))]
        return GpuStateSnapshot(length, self.sink[:length], recent, self.sketch)

    def latest_rows(self, count: int) -> "GpuStateSnapshot":
        """Returns a copy in host memory with up to `count` recent rows, and no sketch."""
        sink, recent, sketch = (x.to("cpu", copy=True) for x in (self.sink, self.recent[-count:], self.sketch[:0]))
        return GpuStateSnapshot(self.length, sink, recent, sketch)

    def restore_rows(self, state: GpuSequenceState, layer: int) -> None:
        """Puts the sink and the recent rows on the GPU. The CPU attends those that are missing."""
        with streams.scope(state.device):
            rows = state.ring.rows[layer].transpose(0, 1)
            count = min(len(self.recent), state.ring.recent)
            ring, recent = rows[cpu.SINK_TOKENS :], self.recent[len(self.recent) - count :]
            first = (self.length - count) % len(ring)
            unwrapped = min(count, len(ring) - first)
            progress = torch.tensor([self.length, self.length - count, len(self.sink)], dtype=torch.int32, device="cpu")
            pairs = (rows, self.sink), (ring[first:], recent[:unwrapped]), (ring, recent[unwrapped:])
            for target, source in (*pairs, (state.progress[layer], progress)):
                target[: len(source)].copy_(source, non_blocking=True)

    def install(self, state: GpuSequenceState, layer: int, dtype: torch.dtype, stored: Stored) -> None:
        """Puts the whole snapshot on the GPU. Tiles that its sketch lacks are made from the `stored` pieces."""
        store = state.store
        with streams.scope(state.device):
            state.reserve(layer, self.length, dtype)
            self.restore_rows(state, layer)
            tiles = min(len(self.sketch), store.tile_index(self.length)) if layer in state.sketch.tiles else 0
            if tiles:
                state.sketch.tiles[layer][:tiles] = self.sketch[:tiles]
                block, tile = divmod(tiles, store.tile_index(store.options.block_size))
                state.progress[layer, 3] = block * store.options.block_size + tile * cpu.TILE
        state.catch_up(layer, self.length, dtype, stored)
