"""Sequences of a store, to and from a saved file. Every API saves through this (docs/format.md)."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from sparse_kv.core import checks, memory, saved_layer, tensor_file
from sparse_kv.core.native import cpu
from sparse_kv.core.saved_layer import Part, SavedLayer
from sparse_kv.core.store import Batch, Store
from sparse_kv.core.tensor_file import Reader, Source

STORAGE = ("block_size", "kv_type", "v_type", "key_transform")
SELECTOR = ("anchor_type", "anchor_num", "block_selection_mode", "layer_step", "token_step", "layer_offset")
# Names for the bytes of summaries. When those change, so must the name: files with another one have their
# summaries made again from their rows.
SKETCH_LAYOUT = "sketch-1"
ANCHOR_LAYOUT = "anchors-1"


def prefix(sequence: int, layer: int) -> str:
    return f"{sequence}.{layer}."


def describe(store: Store) -> dict[str, Any]:
    options = store.options
    return {
        "storage": dataclasses.asdict(store.shape) | {name: getattr(options, name) for name in STORAGE},
        "selector": {name: getattr(options, name) for name in SELECTOR},
        "summary_layout": SKETCH_LAYOUT if options.anchor_type == "SKETCH" else ANCHOR_LAYOUT,
    }


def write(
    path: str,
    store: Store,
    sequences: Sequence[cpu.Sequence],
    facts: Mapping[str, Any],
    tensors: Mapping[str, Source],
) -> None:
    """The sequences, with an API's own facts and tensors."""
    ours = {
        prefix(b, layer) + name: source
        for b, sequence in enumerate(sequences)
        for layer in range(store.shape.layers)
        for name, source in saved_layer.sources(store, sequence, layer).items()
    }
    tensor_file.write(path, {**describe(store), "sequences": len(sequences), **facts}, {**ours, **tensors})


def run_now(task: cpu.Task) -> None:
    """On this thread alone. The caller may be holding a pool's turn, or have no pool."""
    cpu.Pool(1).run(task, 0)


def snapshot(store: Store, row: Batch) -> cpu.Sequence:
    """A copy of a sequence with a caller's table, in which every layer has the batch's length."""
    copy = row._replace(sequences=[sequence := row.sequences[0].clone()])
    for layer in range(store.shape.layers):
        run_now(store.native.claim(copy, layer, 0, False))  # which only takes the table
        if sequence.length(layer) != row.lengths:
            run_now(store.native.claim(copy, layer, 0, True))
    return sequence


class SavedSequences:
    """A file's sequences, checked against the store that will take them. Nothing changes before `fill`.

    `length` takes only the first tokens. Without `summaries`, those are left to be made when needed.
    """

    def __init__(self, reader: Reader, store: Store, length: int | None = None, summaries: bool = True) -> None:
        self._reader, self._store = reader, store
        ours = describe(store)
        with reader.parsing():
            for name, value in ours["storage"].items():
                if (saved := reader.facts["storage"][name]) != value:
                    raise reader.refusal(f"has {name} {saved}, and this cache has {value}")
            alike = {name: reader.facts["selector"][name] == value for name, value in ours["selector"].items()}
            self.same_summaries = alike["anchor_type"] and reader.facts["summary_layout"] == ours["summary_layout"]
            count = checks.integer("sequences", reader.facts["sequences"], 1)
        parts = [Part.SUMMARIES] * (summaries and self.same_summaries) + [Part.IMPORTANCE]
        if alike["anchor_num"]:
            parts.append(Part.ANCHORS)
        if store.options.anchor_type == "DYNAMIC" and not (alike["anchor_type"] and alike["anchor_num"]):
            raise reader.refusal(
                f"lacks {store.options.anchor_num} DYNAMIC anchors a block, which cannot be made from keys alone"
            )
        limit = checks.MAX_TOKENS if length is None else length
        self.layers = [
            [
                SavedLayer(reader, prefix(b, layer), store, limit, parts, all(alike.values()))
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
        size = sum(layer.size() for layers in self.layers for layer in layers)
        memory.require(size - store.native.bytes(), f"loading {reader.path}")

    def check(self) -> None:
        """Reads the whole file once. A store that holds something must not be touched before that has passed."""
        for layers in self.layers:
            for layer in layers:
                layer.check()
        self._reader.check_unread()

    def reserve(self, rows: Sequence[Batch]) -> None:
        """Takes the memory for a batch of one for each sequence. Nothing that can be read changes."""
        for row, length in zip(rows, self.lengths, strict=True):
            for index in range(self._store.shape.layers):
                run_now(self._store.native.claim(row._replace(lengths=0), index, length, False))

    def fill(self, rows: Sequence[Batch]) -> None:
        """Replaces what those sequences hold. If it is interrupted, they hold nothing."""
        try:
            for row, layers in zip(rows, self.layers, strict=True):
                row.sequences[0].truncate(0)
                for index, layer in enumerate(layers):
                    run_now(self._store.native.claim(row._replace(lengths=0), index, layer.length, True))
                    layer.fill(row.sequences[0], index)
            self._reader.check_unread()
        except BaseException:
            for row in rows:
                row.sequences[0].truncate(0)
            raise
