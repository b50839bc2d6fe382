"""Native sequences' blocks, to and from a saved file. Every front end saves through this (docs/format.md)."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from sparse_kv.cache.io import layer as layer_io
from sparse_kv.cache.io.layer import SavedLayer
from sparse_kv.cache.io.tensor_file import Reader, Source
from sparse_kv.core import checks, memory
from sparse_kv.core.native import cpu
from sparse_kv.core.options import MAX_BLOCK_SIZE
from sparse_kv.core.store import BlockPart, BlockStore, NativeBatch

logger = logging.getLogger("sparse_kv")

STORAGE = ("block_size", "kv_type", "v_type", "key_transform")
SELECTOR = ("anchor_type", "anchor_num", "block_selection_mode", "layer_step", "token_step", "layer_offset")
# Names for the bytes of summaries. When those change, so must the name: files with another one have their
# summaries made again from their rows.
SKETCH_LAYOUT = "sketch-1"
ANCHOR_LAYOUT = "anchors-1"


def prefix(sequence: int, layer: int) -> str:
    return f"{sequence}.{layer}."


def describe(store: BlockStore) -> dict[str, Any]:
    options = store.options
    return {
        "storage": dataclasses.asdict(store.shape) | {name: getattr(options, name) for name in STORAGE},
        "selector": {name: getattr(options, name) for name in SELECTOR},
        "summary_layout": SKETCH_LAYOUT if options.anchor_type == "SKETCH" else ANCHOR_LAYOUT,
    }


def contents(
    store: BlockStore, sequences: Sequence[cpu.Sequence], block_size: int | None = None, begin: int = 0
) -> tuple[dict[str, Any], dict[str, Source]]:
    """The facts and the tensors of a file with these sequences from token `begin` on, in blocks of `block_size`."""
    size, facts = block_size or store.options.block_size, describe(store)
    facts["storage"]["block_size"] = size
    tensors = {
        prefix(b, layer) + name: source
        for b, sequence in enumerate(sequences)
        for layer in range(store.shape.layers)
        for name, source in layer_io.sources(store, sequence, layer, size, begin).items()
    }
    return facts | {"sequences": len(sequences)}, tensors


def run_now(task: cpu.Task) -> None:
    """Runs a task on this thread alone. The caller may be holding a pool's turn, or have no pool."""
    cpu.Pool(1).run(task, 0)


def snapshot(store: BlockStore, row: NativeBatch) -> cpu.Sequence:
    """A copy of a sequence with a caller's table, in which every layer has the batch's length."""
    copy = row._replace(sequences=[sequence := row.listed[0].clone()])
    for layer in range(store.shape.layers):
        run_now(store.native.claim(copy, layer, 0, False))  # which only takes the table
        if sequence.length(layer) != row.lengths:
            run_now(store.native.claim(copy, layer, 0, True))
    return sequence


class SavedBlocks:
    """A file's blocks, checked against the store that will take them. Nothing changes before `fill`.

    `length` takes only the first tokens. Without `summaries`, those are left to be made when needed. With `reblock`,
    the file's block size may differ from the store's. A file that lacks the first tokens starts at `begin`.
    """

    def __init__(
        self,
        reader: Reader,
        store: BlockStore,
        length: int | None = None,
        *,
        summaries: bool = True,
        reblock: bool = False,
        begin: int = 0,
    ) -> None:
        self._reader, self._store = reader, store
        ours = describe(store)
        with reader.parsing():
            size = checks.integer("block_size", reader.facts["storage"]["block_size"], 1, MAX_BLOCK_SIZE)
            movable = layer_io.movable_parts(store, size)
            for name, value in ours["storage"].items():
                if (saved := reader.facts["storage"][name]) != value and not (
                    name == "block_size" and reblock and movable
                ):
                    remedy = f"; set {name} to {saved}" if name in ("kv_type", "v_type") else ""
                    raise reader.refusal(f"has {name} {saved}, and this cache has {value}{remedy}")
            alike = {name: reader.facts["selector"][name] == value for name, value in ours["selector"].items()}
            same_layout = alike["anchor_type"] and reader.facts["summary_layout"] == ours["summary_layout"]
            self.same_summaries = same_layout and BlockPart.SUMMARIES in movable
            count = checks.integer("sequences", reader.facts["sequences"], 1)
        wanted = {
            BlockPart.SUMMARIES: summaries and self.same_summaries,
            BlockPart.IMPORTANCE: True,
            BlockPart.ANCHORS: alike["anchor_num"],
        }
        parts, same_selector = [part for part in movable if wanted.get(part)], all(alike.values()) and not reblock
        if store.options.anchor_type == "DYNAMIC" and not (alike["anchor_type"] and alike["anchor_num"]):
            raise reader.refusal(
                f"lacks {store.options.anchor_num} DYNAMIC anchors a block, which cannot be made from keys alone"
            )
        limit = checks.MAX_TOKENS if length is None else length
        self.layers = [
            [
                SavedLayer(reader, prefix(b, layer), store, size, begin, limit, parts, same_selector)
                for layer in range(store.shape.layers)
            ]
            for b in range(count)
        ]
        if any(len({layer.saved_length for layer in layers}) > 1 for layers in self.layers):
            raise reader.damage("the layers of a sequence differ in length")
        self.lengths = [layers[0].length for layers in self.layers]
        if length is not None and min(self.lengths) < length:
            raise ValueError(f"length is {length}, and {reader.path} holds {min(self.lengths)} tokens")
        if max(self.lengths) > store.options.max_seq_len:
            raise reader.refusal(f"holds {max(self.lengths)} tokens, and max_seq_len is {store.options.max_seq_len}")
        self._size = sum(layer.size() for layers in self.layers for layer in layers)
        memory.require(self._size - store.native.bytes(), f"loading {reader.path}")

    def check(self, replaced: Sequence[cpu.Sequence]) -> None:
        """Reads the whole file once. A store that holds something must not be touched before that has passed.

        If any of the `replaced` sequences has tokens, the blocks stay in memory, since a second reading could fail
        after they have been overwritten. Only where there is no room for that are they read again.
        """
        keep = any(each.length(layer) for each in replaced for layer in range(self._store.shape.layers))
        try:
            memory.require(keep * (self._size + max(0, self._size - self._store.native.bytes())), "a second copy")
        except MemoryError as error:
            logger.warning("%s is read twice, and a failure would empty the cache: %s", self._reader.path, error)
            keep = False
        for layers in self.layers:
            for layer in layers:
                layer.check(keep)
        self._reader.check_unread()

    def reserve(self, rows: Sequence[NativeBatch]) -> None:
        """Takes the memory for a batch of one for each sequence. Nothing that can be read changes."""
        for row, length in zip(rows, self.lengths, strict=True):
            for index in range(self._store.shape.layers):
                run_now(self._store.native.claim(row._replace(lengths=0), index, length, False))

    def fill(self, rows: Sequence[NativeBatch], start: int = 0) -> None:
        """Replaces what those sequences hold from token `start` on. If it fails, they end there."""
        try:
            for row, layers in zip(rows, self.layers, strict=True):
                row.listed[0].truncate(start)
                for index, layer in enumerate(layers):
                    run_now(self._store.native.claim(row._replace(lengths=start), index, layer.length - start, True))
                    layer.fill(row.listed[0], index, start)
            self._reader.check_unread()
        except BaseException:
            for row in rows:
                row.listed[0].truncate(start)
            raise
