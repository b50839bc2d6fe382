"""Checkpoints of a quantized sequence's latest rows.

Those rows are also held unquantized, in rings that later tokens overwrite. After a plain rewind they would be read
from the blocks, and the same question would get other logits than before.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockPart, BlockStore
from sparse_kv.gpu.snapshot import GpuStateSnapshot
from sparse_kv.gpu.state import GpuSequenceState
from sparse_kv.ops.prefill import AttentionParams

GpuStates = dict[torch.device, GpuSequenceState]
# The most rows of a GPU's ring that are kept. That is all of them, with the default window and blocks of 256.
MAX_GPU_ROWS = 320


class RowCheckpoint(NamedTuple):
    """The rows that a sequence held unquantized at one length, by layer."""

    exact: dict[int, tuple[bytes, bytes, bytearray]]  # the key transform's first and last rows, and its open tile
    gpu: dict[int, GpuStateSnapshot]

    @classmethod
    def of(
        cls, store: BlockStore, native: cpu.Sequence, length: int, gpu: GpuStates, pending: dict[int, GpuStateSnapshot]
    ) -> "RowCheckpoint | None":
        """Copies the rows, or returns None where a rewind loses nothing."""
        exact, rows, size = {}, {}, store.options.file_block_size
        for layer in range(store.shape.layers) if store.options.key_transform else ():
            # A tile is encoded again when it fills, about the mean of all its keys.
            tile = bytearray(cpu.part_bytes(native, BlockPart.ROWS, size) if length % size else 0)
            if tile:
                cpu.copy_out(native, layer, BlockPart.ROWS, length // size, memoryview(tile), size)
            exact[layer] = (*cpu.exact_rows(native, layer), tile)
        if store.options.quantized:
            held = {layer: GpuStateSnapshot.of(own, layer) for own in gpu.values() for layer in own.ring.rows}
            rows = {layer: own.latest_rows(MAX_GPU_ROWS) for layer, own in (held | pending).items()}
        return cls(exact, rows) if exact or rows else None

    def restore(
        self,
        store: BlockStore,
        native: cpu.Sequence,
        length: int,
        gpu: GpuStates,
        pending: dict[int, GpuStateSnapshot],
        params: Mapping[int, AttentionParams],
    ) -> None:
        """Puts the rows back into a sequence that has just been truncated to their length.

        A question is waiting, so only those cross the bus that a layer's window still reaches.
        """
        size = store.options.file_block_size
        for layer, (sink, recent, tile) in self.exact.items():
            if tile:
                cpu.copy_in(native, layer, BlockPart.ROWS, length // size, memoryview(tile), size)
            cpu.set_exact_rows(native, layer, sink, recent)
        for layer, rows in self.gpu.items():
            state = next((own for own in gpu.values() if layer in own.ring.rows), None)
            if state is not None and layer not in pending:
                selection = store.options.selection(layer, params[layer].sliding if layer in params else length)
                reach = cpu.attend_range(selection, store.options.block_size, store.options.unit, length + 1)
                first = max(0, len(rows.recent) - (length - reach.window_begin))
                rows._replace(recent=rows.recent[first:]).restore_rows(state, layer)
            else:
                pending[layer] = rows._replace(sketch=pending.get(layer, rows).sketch)
