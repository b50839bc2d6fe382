"""One layer of one sequence, to and from a saved file's tensors (docs/format.md)."""

import itertools
from collections.abc import Iterable, Iterator

import torch

from sparse_kv.cache.io.tensor_file import CHUNK_BYTES, Reader, Source, bytes_of
from sparse_kv.core import checks
from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockPart, BlockStore


def integers(values: Iterable[int]) -> Source:
    return Source.of(torch.tensor(list(values), dtype=torch.int32, device="cpu"))


def _form(
    store: BlockStore, sequence: cpu.Sequence, part: BlockPart, block_size: int
) -> tuple[torch.dtype, tuple[int, ...]]:
    """The type and shape of a part for one block."""
    if part == BlockPart.IMPORTANCE:
        return torch.float32, (block_size, store.shape.q_heads)
    if part == BlockPart.ANCHORS:
        return torch.int32, (store.shape.q_heads, store.options.anchor_num or 1)
    return torch.uint8, (cpu.part_bytes(sequence, part, block_size),)


def movable_parts(store: BlockStore, block_size: int) -> list[BlockPart]:
    """The parts that can move between the store's blocks and a file's of this size. Tiles must stay whole."""
    if block_size == store.options.block_size:
        return list(BlockPart)
    tiled = block_size % cpu.TILE == store.options.block_size % cpu.TILE == 0
    if tiled and store.options.anchor_type == "SKETCH":
        return [BlockPart.ROWS, BlockPart.SUMMARIES]
    return [BlockPart.ROWS] if tiled or not store.options.key_transform else []


def _exact_row(store: BlockStore) -> tuple[int, int, int]:
    return store.shape.kv_heads, 2, -(-store.shape.head_dim // 16) * 16


def _chunks(
    sequence: cpu.Sequence, layer: int, part: BlockPart, blocks: range, block_size: int
) -> Iterator[memoryview]:
    size = cpu.part_bytes(sequence, part, block_size)
    step = min(len(blocks), max(1, CHUNK_BYTES // size))
    buffer = memoryview(bytearray(step * size))
    for first in blocks[::step]:
        chunk = buffer[: (blocks.stop - first) * size]
        cpu.copy_out(sequence, layer, part, first, chunk, block_size)
        yield chunk


def sources(store: BlockStore, sequence: cpu.Sequence, layer: int, block_size: int, begin: int) -> dict[str, Source]:
    """The tensors to write for a layer, in blocks of this size, from token `begin` on. Blocks are copied only then."""
    steps, picks, preselection = cpu.selection_state(sequence, layer)
    tensors = {"counts": integers([sequence.length(layer), steps])}
    for part in movable_parts(store, block_size):
        blocks = range(begin // block_size, cpu.blocks_with(sequence, layer, part, block_size))
        dtype, each = _form(store, sequence, part, block_size)
        chunks = _chunks(sequence, layer, part, blocks, block_size)
        tensors[part.name.lower()] = Source(dtype, (len(blocks), *each), chunks)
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
    """One layer in a file. Its small tensors are read and checked at once, and its blocks when they are wanted.

    The file has blocks of `block_size` from token `begin` on. Only the tokens before `limit` are taken, and only the
    named optional `parts`. The latest picks mean nothing to another selector, and are taken only with `same_selector`.
    """

    def __init__(
        self,
        reader: Reader,
        prefix: str,
        store: BlockStore,
        block_size: int,
        begin: int,
        limit: int,
        parts: Iterable[BlockPart],
        same_selector: bool,
    ) -> None:
        self._reader, self._prefix, self._store = reader, prefix, store
        self._block_size, self._first = block_size, begin // block_size
        self._held: dict[BlockPart, list[memoryview]] = {}
        self._parts, self._probe = [BlockPart.ROWS, *parts], store.native.new_sequence(False)
        counts = reader.integers(prefix + "counts", 2)
        self._require("counts", len(counts) == 2 and all(0 <= count <= checks.MAX_TOKENS for count in counts))
        self.saved_length, self.steps = counts
        self.length = min(limit, self.saved_length)
        self._blocks = {part: self._count(part) for part in self._parts}
        self._require("rows", self._first + self._blocks[BlockPart.ROWS] == -(-self.saved_length // block_size))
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

    def _end_block(self, part: BlockPart, length: int) -> int:
        """How many blocks of a sequence this long can have the part."""
        size = self._block_size
        return length // size if part == BlockPart.SUMMARIES else -(-length // size)

    def _part_bytes(self, part: BlockPart) -> int:
        return cpu.part_bytes(self._probe, part, self._block_size)

    def _count(self, part: BlockPart) -> int:
        dtype, each = _form(self._store, self._probe, part, self._block_size)
        return self._reader.count(
            self._prefix + part.name.lower(), [dtype], each, self._end_block(part, self.saved_length)
        )

    def _read_preselection(self) -> tuple[list[int], int] | None:
        size = self._store.options.block_size
        if not (values := self._reader.integers(self._prefix + "preselection", 1 + self.saved_length // size)):
            return None
        end, *blocks = values
        self._require("preselection", 0 <= end * size <= self.saved_length and ascending(blocks, 0, end))
        return (blocks, end) if end * size <= self.length else None

    def _read_picks(self) -> tuple[int, int, int, int, bool, list[list[int]]] | None:
        """Reads the latest selection. A later layer may have made it, a token further on: the planner checks that."""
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
            min(blocks, self._end_block(part, self.length)) * self._part_bytes(part)
            for part, blocks in self._blocks.items()
        )

    def _checked_chunks(self, part: BlockPart) -> Iterator[memoryview]:
        """Reads a part, checking the indices in anchors and sketches. Rows and importance may hold any bytes."""
        options = self._store.options
        for chunk in self._reader.chunks(self._prefix + part.name.lower(), self._part_bytes(part)):
            if part == BlockPart.ANCHORS:
                self._require("anchors", int(torch.frombuffer(chunk, dtype=torch.int32).max()) < options.block_size)
            if part == BlockPart.SUMMARIES and options.anchor_type == "SKETCH":
                self._require("summaries", cpu.valid_sketches(self._store.layout, chunk))
            yield chunk

    def check(self, keep: bool) -> None:
        """Reads the blocks' parts. With `keep`, those that are wanted stay in memory, and `fill` takes them there."""
        for part in self._parts:
            left, kept = self._end_block(part, self.length) * self._part_bytes(part) if keep else 0, []
            for chunk in self._checked_chunks(part):
                kept.append(memoryview(bytes(chunk[:left])))
                left = max(0, left - len(chunk))
            if keep:
                self._held[part] = kept

    def fill(self, sequence: cpu.Sequence, layer: int, start: int = 0) -> None:
        """Copies in the tokens from `start`, where a block begins. The layer must just have claimed them."""
        for part in self._parts:
            size, first, last = self._part_bytes(part), self._first, self._end_block(part, self.length)
            for chunk in self._held.pop(part) if part in self._held else self._checked_chunks(part):
                if (low := max(first, start // self._block_size)) < min(last, first + len(chunk) // size):
                    wanted = chunk[(low - first) * size : (last - first) * size]
                    cpu.copy_in(sequence, layer, part, low, wanted, self._block_size)
                first += len(chunk) // size
        if self._store.options.key_transform:
            cpu.set_exact_rows(sequence, layer, *self._exact)
        if self._preselection:
            sequence.preselect(layer, *self._preselection)
        cpu.resume(sequence, layer, self.steps, self._picks)
