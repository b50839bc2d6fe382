"""A segment file of the disk tier: a stretch of one sequence, which continues that of another file."""

from collections import abc
from typing import Any, NamedTuple

import numpy as np
import torch

from sparse_kv.cache.io import blocks
from sparse_kv.cache.io.layer import ascending
from sparse_kv.cache.io.model_file import STATE_PREFIX, checkpoint_tensors, read_state
from sparse_kv.cache.io.tensor_file import Reader, Source
from sparse_kv.cache.sequence import Checkpoint, Sequence
from sparse_kv.core import checks
from sparse_kv.core.native import cpu
from sparse_kv.core.store import BlockStore


class SegmentInfo(NamedTuple):
    """Where a segment stands in its sequence."""

    parent: str | None  # the name of a file that has the tokens before `begin`, itself or through its parents
    begin: int  # a multiple of the tile
    tokens: np.ndarray
    checkpoints: list[int]  # the lengths at which it has the recurrent state

    @property
    def end(self) -> int:
        return self.begin + len(self.tokens)


def contents(store: BlockStore, sequence: Sequence, info: SegmentInfo) -> tuple[dict[str, Any], dict[str, Source]]:
    """The facts and tensors of a segment. They stay as they are, whatever happens to the sequence afterwards."""
    native = sequence.native.clone()
    native.truncate(info.end)
    facts, tensors = blocks.contents(store, [native], cpu.TILE, info.begin)
    tensors["token_ids"] = Source.of(torch.from_numpy(info.tokens))
    tensors |= checkpoint_tensors(sequence, info.checkpoints)
    return facts | {"segment": {"parent": info.parent, "begin": info.begin, "checkpoints": info.checkpoints}}, tensors


def read_info(path: str) -> SegmentInfo:
    with Reader(path) as reader, reader.parsing():
        facts, tokens = reader.facts["segment"], reader.tensor("token_ids", checks.INT32, (), checks.MAX_TOKENS)
        lengths = [checks.integer("checkpoints", length) for length in facts["checkpoints"]]
        info = SegmentInfo(facts["parent"], checks.integer("begin", facts["begin"]), tokens.numpy(), lengths)
        placed = len(tokens) and info.begin % cpu.TILE == 0 and isinstance(info.parent, str | None)
        if not (placed and ascending(lengths, 1, info.end + 1)):
            raise reader.damage("its place in its sequence is impossible")
        return info


def load_rows(path: str, info: SegmentInfo, sequence: Sequence, start: int, end: int) -> None:
    """Replaces a sequence's tokens from `start`, a multiple of the tile, with a segment's up to `end`."""
    with Reader(path) as reader:
        saved = blocks.SavedBlocks(reader, sequence.store, end, reblock=True, begin=info.begin)
        if len(saved.lengths) != 1 or reader.facts["storage"]["block_size"] != cpu.TILE:
            raise reader.damage("it is not one sequence in blocks of a tile")
        saved.fill([sequence.as_batch()], start)
    sequence.length = end


def load_checkpoint(path: str, sequence: Sequence, recurrent_layers: abc.Sequence[int]) -> None:
    """Gives a sequence the recurrent state that a segment has for its length."""
    if recurrent_layers:
        with Reader(path) as reader:
            sequence.recurrent = read_state(reader, f"{sequence.length}.{STATE_PREFIX}", 1, recurrent_layers)
        sequence.checkpoints[sequence.length] = Checkpoint(sequence.recurrent)
