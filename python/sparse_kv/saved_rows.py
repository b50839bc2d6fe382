"""An `Attention`'s rows, to and from a saved file: their sequences, what their prompts left, and their GPU's share."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sparse_kv.attention import Attention, Row
from sparse_kv.core import checks, identity, memory, pool, saved
from sparse_kv.core.native import cpu
from sparse_kv.core.saved import SavedSequences, prefix
from sparse_kv.core.saved_layer import ascending, integers
from sparse_kv.core.tensor_file import Reader, Source, bytes_of
from sparse_kv.gpu.held import Held
from sparse_kv.gpu.resident import MOST_RECENT_ROWS
from sparse_kv.ops.importance import LAST_QUERIES


def stored_lengths(attention: Attention) -> list[int]:
    """What each row has in every layer."""
    attention.settle()
    return [min(map(row.sequence.length, range(attention.store.shape.layers))) for row in attention.rows]


def save(
    path: str, attention: Attention, lengths: Sequence[int], facts: Mapping[str, Any], tensors: Mapping[str, Source]
) -> None:
    """The first rows, each up to its length, with an API's own facts and tensors."""
    attention.settle()
    store, sequences, ours = attention.store, [], {}
    for b, length in enumerate(lengths):
        live = attention.rows[b]
        if store.options.sparse and not (store.options.scans_all and (live.residents or live.waiting)):
            pool.run(attention.workers, store.native.summarize(attention.batch(b, b + 1, length)))
        row = Row(live.sequence.clone(), live.last_queries)  # a whole clone would copy the GPU's sketch
        row.truncate(length)
        sequences.append(row.sequence)
        for layer, (end, q) in row.last_queries.items():
            ours[prefix(b, layer) + "queries"] = Source.of(q)
            ours[prefix(b, layer) + "queries_end"] = integers([end])
        for layer, (among, best) in live.preselected.items():
            ours[prefix(b, layer) + "ranking"] = integers([among, *best])
        held = {layer: Held.of(store, own, layer) for own in live.residents.values() for layer in own.rows}
        for layer, own in (held | live.waiting).items():
            if own.length >= length:
                _, sink, recent, sketch = own.truncate(length)
                named = {"gpu_sink": sink, "gpu_recent": recent, "gpu_sketch": sketch[: store.tile_index(length)]}
                ours |= {prefix(b, layer) + name: Source.of(tensor) for name, tensor in named.items()}
    saved.write(path, store, sequences, facts, {**ours, **tensors})


class SavedRows:
    """A file's rows, checked against the attention that will take them. Nothing changes before `fill`."""

    def __init__(self, reader: Reader, attention: Attention, device: torch.device, length: int | None = None) -> None:
        self._reader, self._attention, self._device = reader, attention, device
        self._on_gpu = device.type == "cuda"
        store = attention.store
        self._scans = self._on_gpu and store.options.scans_all
        self.sequences = SavedSequences(reader, store, length, summaries=not self._scans)
        self._rows = [self._read_row(b) for b in range(len(self.sequences.lengths))]

    def _read_row(self, b: int) -> Row:
        reader, store = self._reader, self._attention.store
        row, length = Row(store.native.new_sequence(False)), self.sequences.layers[b][0].saved_length
        for layer in range(store.shape.layers):
            at, each = prefix(b, layer), (store.shape.q_heads, store.shape.head_dim)
            q, ends = (
                reader.tensor(at + "queries", checks.FLOATS, each, LAST_QUERIES),
                reader.integers(at + "queries_end", 1),
            )
            if len(q) and not (ends and len(q) <= ends[0] <= length):
                raise reader.damage(f"its tensor {at}queries_end is missing or holds an impossible value")
            if len(q) and store.options.needs_importance:
                row.last_queries[layer] = (ends[0], q.to(self._device))
            among, *best = reader.integers(at + "ranking", checks.MAX_TOKENS) or [-1]
            if not ascending(sorted(best), 0, among):
                raise reader.damage(f"its tensor {at}ranking holds impossible values")
            if among >= 0 and store.options.preselect_block:
                row.preselected[layer] = (among, best[: store.options.preselect_block_count])
            if self._on_gpu:
                row.waiting[layer] = self._read_held(at, length)
        row.truncate(self.sequences.lengths[b])
        return row

    def _read_held(self, at: str, length: int) -> Held:
        """A file made on the CPU gives one that is empty."""
        reader, store = self._reader, self._attention.store
        heads = store.shape.kv_heads
        row, tile = (2, heads, store.shape.head_dim), (heads, cpu.sketch_bytes(store.layout))
        sink = reader.tensor(at + "gpu_sink", checks.FLOATS, row, min(length, cpu.SINK_TOKENS))
        recent = reader.tensor(at + "gpu_recent", checks.FLOATS, row, length)[-MOST_RECENT_ROWS:]
        sketch = torch.empty(0, *tile, dtype=torch.uint8, device="cpu")
        if self._scans and self.sequences.same_summaries:
            sketch = reader.tensor(at + "gpu_sketch", [torch.uint8], tile, store.tile_index(length))
        if not cpu.valid_sketches(store.layout, bytes_of(sketch)):
            raise reader.damage(f"its tensor {at}gpu_sketch holds impossible values")
        return Held(length, sink, recent, sketch)

    def fill(self) -> None:
        """Replaces the attention's first rows, which must exist."""
        attention = self._attention
        attention.settle()
        batches = [attention.batch(b, b + 1) for b in range(len(self._rows))]
        self.sequences.reserve(batches)
        for live in attention.rows[: len(self._rows)]:
            live.truncate(0)
        attention.reset_policy()
        self.sequences.fill(batches)
        for live, row in zip(attention.rows, self._rows, strict=False):
            live.last_queries, live.preselected, live.waiting = row.last_queries, row.preselected, row.waiting
        # A graph that was captured before the load may be replayed without another call.
        for live in attention.rows[: len(self._rows)]:
            for resident in live.residents.values():
                for layer, rows in list(resident.rows.items()):
                    attention.wake(layer, rows)


@memory.reported
def save_first(path: Any, attention: Attention, length: Any, config: Any) -> None:
    """For a caller that counts lengths itself: `length` tokens of the first rows that have as many."""
    path, length, stored = checks.path("path", path), checks.integer("length", length), stored_lengths(attention)
    if length > stored[0]:
        raise ValueError(f"length is {length}, and some layer has stored only {stored[0]} tokens")
    lengths = [length for _ in itertools.takewhile(lambda own: own >= length, stored)]
    save(path, attention, lengths, {"settings": identity.settings(config)}, {})


@memory.reported
def load_first(
    path: Any, attention: Attention, length: Any, config: Any, device: torch.device, add_rows: Callable[[int], Any]
) -> list[int]:
    """Into an attention that may hold something. Returns how many decode steps each layer has taken."""
    path, length = checks.path("path", path), checks.integer("length", length)
    with Reader(path) as reader:
        identity.check_settings(reader, config)
        rows = SavedRows(reader, attention, device, length)
        rows.sequences.check()
        add_rows(len(rows.sequences.lengths))
        rows.fill()
    return [layer.steps for layer in rows.sequences.layers[0]]
