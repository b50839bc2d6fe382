"""One layer of one sequence, to and from a saved file's tensors (docs/format.md)."""

import itertools
from collections.abc import Iterable, Iterator
from enum import IntEnum

import torch

from sparse_kv.core import checks
from sparse_kv.core.native import cpu
from sparse_kv.core.store import Store
from sparse_kv.core.tensor_file import CHUNK_BYTES, Reader, Source, bytes_of


class Part(IntEnum):
    """What a block has: csrc/store/snapshot.h. Files use these names, in lower case."""

    ROWS = 0
    SUMMARIES = 1
    IMPORTANCE = 2
    ANCHORS = 3


def integers(values: Iterable[int]) -> Source:
    return Source.of(torch.tensor(list(values), dtype=torch.int32, device="cpu"))


def _form(store: Store, sequence: cpu.Sequence, part: Part) -> tuple[torch.dtype, tuple[int, ...]]:
    """The type and shape of a part for one block."""
    if part == Part.IMPORTANCE:
        return torch.float32, (store.options.block_size, store.shape.q_heads)
    if part == Part.ANCHORS:
        return torch.int32, (store.shape.q_heads, store.options.anchor_num or 1)
    return torch.uint8, (cpu.part_bytes(sequence, part),)


def _exact_row(store: Store) -> tuple[int, int, int]:
    return store.shape.kv_heads, 2, -(-store.shape.head_dim // 16) * 16


def _chunks(sequence: cpu.Sequence, layer: int, part: Part, blocks: int) -> Iterator[memoryview]:
    size = cpu.part_bytes(sequence, part)
    step = min(blocks, max(1, CHUNK_BYTES // size))
    buffer = memoryview(bytearray(step * size))
    for first in range(0, blocks, step):
        chunk = buffer[: (blocks - first) * size]
        cpu.copy_out(sequence, layer, part, first, chunk)
        yield chunk


def sources(store: Store, sequence: cpu.Sequence, layer: int) -> dict[str, Source]:
    steps, picks, preselection = cpu.selection_state(sequence, layer)
    tensors = {"counts": integers([sequence.length(layer), steps])}
    for part in Part:
        blocks, (dtype, each) = cpu.blocks_with(sequence, layer, part), _form(store, sequence, part)
        tensors[part.name.lower()] = Source(dtype, (blocks, *each), _chunks(sequence, layer, part, blocks))
    heads, _, dim = each = _exact_row(store)
    for name, rows in zip(("exact_sink", "exact_recent"), cpu.exact_rows(sequence, layer), strict=True):
        tensors[name] = Source(torch.float16, (len(rows) // (4 * heads * dim), *each), [memoryview(rows)])
    if picks:
        *facts, per_head = picks
        tensors["picks"] = integers(itertools.chain(facts, map(len, per_head), *per_head))  # type: ignore[arg-type]
    if preselection:
        tensors["preselection"] = integers([preselection[1], *preselection[0]])
    return tensors


def ascending(values: list[int], low: int, end: int) -> bool:
    """Whether they rise strictly, within [low, end)."""
    return all(a < b for a, b in itertools.pairwise([low - 1, *values, end])) or not values


class SavedLayer:
    """Making one reads and checks the small tensors. The blocks' parts stay in the file until they are wanted.

    Only the first `limit` tokens are taken, and only the named optional `parts`. The latest picks mean nothing
    to another selector, and are taken only with `same_selector`.
    """

    def __init__(
        self, reader: Reader, prefix: str, store: Store, limit: int, parts: Iterable[Part], same_selector: bool
    ) -> None:
        self._reader, self._prefix, self._store = reader, prefix, store
        self._parts, self._probe = [Part.ROWS, *parts], store.native.new_sequence(False)
        counts, size = reader.integers(prefix + "counts", 2), store.options.block_size
        self._require("counts", len(counts) == 2 and all(0 <= count <= checks.MAX_TOKENS for count in counts))
        self.saved_length, self.steps = counts
        self.length = min(limit, self.saved_length)
        self._blocks = {part: self._count(part) for part in self._parts}
        self._require("rows", self._blocks[Part.ROWS] == -(-self.saved_length // size))

        most = self.saved_length if store.options.key_transform else 0
        each, cut = _exact_row(store), self.saved_length - self.length
        sink = reader.tensor(prefix + "exact_sink", [torch.float16], each, min(most, cpu.SINK_TOKENS))
        recent = reader.tensor(prefix + "exact_recent", [torch.float16], each, min(most, cpu.TILE))
        self._exact = bytes(bytes_of(sink[: self.length])), bytes(bytes_of(recent[: max(0, len(recent) - cut)]))

        self._preselection = self._read_preselection() if store.options.preselect_block else None
        self._picks = self._read_picks() if same_selector and not cut else None
        if cut:
            self.steps = 0

    def _require(self, name: str, valid: bool) -> None:
        if not valid:
            raise self._reader.damage(f"its tensor {self._prefix}{name} is missing or holds impossible values")

    def _reach(self, part: Part, length: int) -> int:
        """How many blocks of a sequence this long can have the part."""
        size = self._store.options.block_size
        return length // size if part == Part.SUMMARIES else -(-length // size)

    def _count(self, part: Part) -> int:
        dtype, each = _form(self._store, self._probe, part)
        return self._reader.count(self._prefix + part.name.lower(), [dtype], each, self._reach(part, self.saved_length))

    def _read_preselection(self) -> tuple[list[int], int] | None:
        size = self._store.options.block_size
        if not (values := self._reader.integers(self._prefix + "preselection", 1 + self.saved_length // size)):
            return None
        end, *blocks = values
        self._require("preselection", 0 <= end * size <= self.saved_length and ascending(blocks, 0, end))
        return (blocks, end) if end * size <= self.length else None

    def _read_picks(self) -> tuple[int, int, int, int, bool, list[list[int]]] | None:
        """A layer's picks may have been made by a later layer, a token further on. The planner checks the extent."""
        heads, unit = self._store.shape.kv_heads, self._store.options.unit
        values = self._reader.integers(self._prefix + "picks", 5 + heads + heads * checks.MAX_TOKENS // unit)
        if not values:
            return None
        self._require("picks", len(values) >= 5 + heads and min(values) >= 0)
        (made_by, sink_end, window_begin, tokens, capped), counts = values[:5], values[5 : 5 + heads]
        edges = list(itertools.accumulate(counts, initial=5 + heads))
        per_head = [values[begin:end] for begin, end in itertools.pairwise(edges)]
        self._require(
            "picks",
            made_by < self._store.shape.layers
            and edges[-1] == len(values)
            and sum(counts) * unit <= tokens * heads
            and all(ascending(own, sink_end, window_begin - unit + 1) for own in per_head)
            and not any(position % unit for position in values[5 + heads :]),
        )
        return made_by, sink_end, window_begin, tokens, bool(capped), per_head

    def size(self) -> int:
        """The host memory that it will take."""
        return sum(
            min(blocks, self._reach(part, self.length)) * cpu.part_bytes(self._probe, part)
            for part, blocks in self._blocks.items()
        )

    def _checked_chunks(self, part: Part) -> Iterator[memoryview]:
        """Rows and importance may hold any bytes. Anchors and sketches hold indices."""
        options = self._store.options
        for chunk in self._reader.chunks(self._prefix + part.name.lower(), cpu.part_bytes(self._probe, part)):
            if part == Part.ANCHORS:
                self._require("anchors", int(torch.frombuffer(chunk, dtype=torch.int32).max()) < options.block_size)
            if part == Part.SUMMARIES and options.anchor_type == "SKETCH":
                self._require("summaries", cpu.valid_sketches(self._store.layout, chunk))
            yield chunk

    def check(self) -> None:
        """Reads the blocks' parts without keeping them."""
        for part in self._parts:
            for _ in self._checked_chunks(part):
                pass

    def fill(self, sequence: cpu.Sequence, layer: int) -> None:
        """The layer must just have claimed `length` tokens from nothing."""
        for part in self._parts:
            size, first, last = cpu.part_bytes(sequence, part), 0, self._reach(part, self.length)
            for chunk in self._checked_chunks(part):
                if first < last:
                    cpu.copy_in(sequence, layer, part, first, chunk[: (last - first) * size])
                first += len(chunk) // size
        if self._store.options.key_transform:
            cpu.set_exact_rows(sequence, layer, *self._exact)
        if self._preselection:
            sequence.preselect(layer, *self._preselection)
        cpu.resume(sequence, layer, self.steps, self._picks)
