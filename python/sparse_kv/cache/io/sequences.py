"""Sequences to and from a saved file: their blocks, what their prompts left for selection, and their GPU state."""

from collections import abc
from typing import Any

import torch

from sparse_kv.cache.io import blocks
from sparse_kv.cache.io.blocks import SavedBlocks, prefix
from sparse_kv.cache.io.layer import ascending, integers
from sparse_kv.cache.io.tensor_file import Reader, Source, bytes_of
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.cache.sequence import Sequence
from sparse_kv.core import checks
from sparse_kv.core.native import cpu
from sparse_kv.gpu.sizes import MAX_RECENT_ROWS
from sparse_kv.gpu.snapshot import GpuStateSnapshot
from sparse_kv.ops.importance import LAST_QUERIES


def contents(
    cache: KVCache, sequences: abc.Sequence[Sequence], length: int | None = None, block_size: int | None = None
) -> tuple[dict[str, Any], dict[str, Source]]:
    """The facts and the tensors of a file with each sequence, or with its first `length` tokens."""
    store, natives, ours = cache.store, [], {}
    for b, live in enumerate(sequences):
        end = live.length if length is None else length
        if store.options.sparse and not (store.options.scans_all and (live.gpu or live.gpu_pending)):
            cache.run(store.native.summarize(live.as_batch(end)))
        kept = Sequence(store)
        kept.native, kept.last_queries = live.native.clone(), live.last_queries
        kept.truncate(end)
        natives.append(kept.native)
        for layer, (queries_end, q) in kept.last_queries.items():
            ours[prefix(b, layer) + "queries"] = Source.of(q)
            ours[prefix(b, layer) + "queries_end"] = integers([queries_end])
        for layer, (among, best) in live.preselected.items():
            ours[prefix(b, layer) + "ranking"] = integers([among, *best])
        held = {layer: GpuStateSnapshot.of(own, layer) for own in live.gpu.values() for layer in own.ring.rows}
        for layer, own in (held | live.gpu_pending).items():
            if own.length >= end:
                _, sink, recent, sketch = own.truncate(end)
                named = {"gpu_sink": sink, "gpu_recent": recent, "gpu_sketch": sketch[: store.tile_index(end)]}
                ours |= {prefix(b, layer) + name: Source.of(tensor) for name, tensor in named.items()}
    facts, tensors = blocks.contents(store, natives, block_size)
    return facts, tensors | ours


class SavedSequences:
    """A file's sequences, checked against the cache that will take them. Nothing changes before `fill`."""

    def __init__(
        self, reader: Reader, cache: KVCache, device: torch.device, length: int | None = None, reblock: bool = False
    ) -> None:
        self._reader, self._cache, self._device = reader, cache, device
        self._scans = device.type == "cuda" and cache.options.scans_all
        self.blocks = SavedBlocks(reader, cache.store, length, summaries=not self._scans, reblock=reblock)
        self._extras = [self._read_extras(b) for b in range(len(self.blocks.lengths))]

    def fill(self, sequences: abc.Sequence[Sequence]) -> None:
        """Replaces what these sequences hold. Synchronize the backend first."""
        batches = [sequence.as_batch() for sequence in sequences]
        self.blocks.reserve(batches)
        for live in sequences:
            live.truncate(0)
        self.blocks.fill(batches)
        for live, read in zip(sequences, self._extras, strict=True):
            live.length, live.last_queries = read.length, read.last_queries
            live.preselected, live.gpu_pending = read.preselected, read.gpu_pending

    def _read_extras(self, b: int) -> Sequence:
        """Reads all of a sequence but its blocks."""
        reader, store = self._reader, self._cache.store
        sequence, length = Sequence(store), self.blocks.layers[b][0].saved_length
        for layer in range(store.shape.layers):
            at, each = prefix(b, layer), (store.shape.q_heads, store.shape.head_dim)
            q = reader.tensor(at + "queries", checks.FLOATS, each, LAST_QUERIES)
            ends = reader.integers(at + "queries_end", 1)
            if len(q) and not (ends and len(q) <= ends[0] <= length):
                raise reader.damage(f"its tensor {at}queries_end is missing or holds an impossible value")
            if len(q) and store.options.needs_importance:
                sequence.last_queries[layer] = (ends[0], q.to(self._device))
            among, *best = reader.integers(at + "ranking", checks.MAX_TOKENS) or [-1]
            if not ascending(sorted(best), 0, among):
                raise reader.damage(f"its tensor {at}ranking holds impossible values")
            if among >= 0 and store.options.preselect_block:
                sequence.preselected[layer] = (among, best[: store.options.preselect_block_count])
            if self._device.type == "cuda":
                sequence.gpu_pending[layer] = self._read_gpu_state(at, length)
        sequence.truncate(self.blocks.lengths[b])
        return sequence

    def _read_gpu_state(self, at: str, length: int) -> GpuStateSnapshot:
        """Reads a layer's GPU state. A file made on the CPU gives an empty one."""
        reader, store = self._reader, self._cache.store
        heads = store.shape.kv_heads
        row, tile = (2, heads, store.shape.head_dim), (heads, cpu.sketch_bytes(store.layout))
        sink = reader.tensor(at + "gpu_sink", checks.FLOATS, row, min(length, cpu.SINK_TOKENS))
        recent = reader.tensor(at + "gpu_recent", checks.FLOATS, row, length)[-MAX_RECENT_ROWS:]
        sketch = torch.empty(0, *tile, dtype=torch.uint8, device="cpu")
        if self._scans and self.blocks.same_summaries:
            sketch = reader.tensor(at + "gpu_sketch", [torch.uint8], tile, store.tile_index(length))
        if not cpu.valid_sketches(store.layout, bytes_of(sketch)):
            raise reader.damage(f"its tensor {at}gpu_sketch holds impossible values")
        return GpuStateSnapshot(length, sink, recent, sketch)
