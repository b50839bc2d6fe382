"""The description of one forward pass."""

import enum
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from sparse_kv.cache.kv_cache import RowReader
from sparse_kv.cache.sequence import Sequence
from sparse_kv.core.native import cpu


class Mode(enum.Enum):
    """How a sequence's new tokens attend."""

    DECODE = enum.auto()  # each token has a selection of its own
    EXTEND = enum.auto()  # the same for the tokens of a prompt, which dense layers take as a chunk
    STREAMED_DECODE = enum.auto()  # the tokens attend every row, on the model's device
    PREFILL = enum.auto()  # a chunk of a prompt: dense, or as a prefill policy says


class BatchEntry(NamedTuple):
    """One sequence's part of a forward pass."""

    sequence: Sequence
    past_len: int
    query_len: int
    mode: Mode
    remaining: int = 0  # the prompt's tokens after these, where the front end knows
    checkpoints: tuple[int, ...] = ()  # lengths inside the chunk at which to keep the recurrent state
    reader: RowReader | None = None  # in place of the plain one
    draft: bool = False  # the tokens after the first may be rejected, so the recurrent state is kept after each
    position_offset: int = 0  # of its rotary positions, after an image
    chunk: int = 0  # in a long step, the tokens that all but attention takes at a time
    dense: bool = False  # a chunk ignores the prefill policy


@dataclass(frozen=True)
class ForwardBatch:
    """The sequences of one forward pass. Their tokens lie end to end, and one-token decodes come first."""

    entries: tuple[BatchEntry, ...]
    # Told each layer and the share of dense attention that a decode step kept, float32 [sequences, q_heads].
    on_mass: Callable[[int, torch.Tensor], None] | None = None
    slots: cpu.SequenceSlots | None = None  # through which a CUDA graph finds the sequences

    @cached_property
    def decodes(self) -> list[Sequence]:
        """The leading sequences, which take one native step together."""
        single = itertools.takewhile(lambda entry: entry.mode is Mode.DECODE and entry.query_len == 1, self.entries)
        return [entry.sequence for entry in single]

    @cached_property
    def buffered(self) -> list[Sequence]:
        """Those whose recurrent state goes into the buffers that a graph can hold: the decodes, or a leading draft."""
        return self.decodes or [entry.sequence for entry in self.entries[:1] if entry.draft]

    @cached_property
    def others(self) -> list[tuple[BatchEntry, slice]]:
        """The remaining entries, each with its place among the batch's tokens."""
        entries = self.entries[len(self.decodes) :]
        edges = itertools.accumulate((entry.query_len for entry in entries), initial=len(self.decodes))
        return [(entry, slice(*span)) for entry, span in zip(entries, itertools.pairwise(edges), strict=True)]

    def positions(self) -> list[int]:
        return [x.past_len + x.position_offset + i for x in self.entries for i in range(x.query_len)]
