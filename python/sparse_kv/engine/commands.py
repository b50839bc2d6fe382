"""What the engine tells the workers. Commands are plain data, but for those that only a single rank ever gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sparse_kv.cache.sequence import Sequence
from sparse_kv.engine.sampling import SamplingMetadata


class Fork(NamedTuple):
    """Starts a sequence, empty or with the first `length` tokens of another."""

    sequence_id: int
    source_id: int | None
    length: int


class Retire(NamedTuple):
    """A sequence will not run again. It takes a checkpoint where it ends, with its latest exact rows if `rows`."""

    sequence_id: int
    rows: bool


class Trim(NamedTuple):
    """Cuts a retired sequence to its first `length` tokens. With none, it is gone."""

    sequence_id: int
    length: int
    freed: list[int]  # blocks that nothing holds any more


class DropCheckpoint(NamedTuple):
    """Frees one checkpoint of a sequence."""

    sequence_id: int
    length: int


class MoveGpuState(NamedTuple):
    """Gives a retired sequence's GPU state to another that shares `length` tokens with it, or to none."""

    source_id: int
    target_id: int | None = None
    length: int = 0


class Reject(NamedTuple):
    """Takes back the drafted tokens of a sequence's latest step, from `length` on."""

    sequence_id: int
    length: int


class Draft(NamedTuple):
    """Asks the model's MTP head for so many `tokens` to follow a sequence and its latest sampled token."""

    sequence_id: int
    token_id: int
    tokens: int


class Load(NamedTuple):
    """Has a function fill a sequence from disk. It returns that one or a longer fork of it, or None if it cannot."""

    sequence_id: int
    read: Callable[[Sequence], Sequence | None]
    is_whole: bool = False  # no prompt continues it


class Save(NamedTuple):
    """Has a function write a sequence to disk."""

    sequence_id: int
    write: Callable[[Sequence], None]


class GetUsage(NamedTuple):
    """Asks how much a sequence has attended."""

    sequence_id: int


class MeasureAttention(NamedTuple):
    """Sets ForwardBatch's `on_mass` for the steps that follow."""

    on_mass: Callable[[int, Any], None] | None


class ReleasePages(NamedTuple):
    """Gives the memory of all free blocks back to the system."""


class ResetGraphs(NamedTuple):
    """Drops the CUDA graphs and recordings, which hold the addresses of the weights."""


SequenceCommand = Reject | Draft | Fork | Retire | Trim | DropCheckpoint | MoveGpuState | Load | Save | GetUsage
Command = SequenceCommand | MeasureAttention | ReleasePages | ResetGraphs


class ScheduledChunk(NamedTuple):
    """One request's part of a step."""

    request_id: int
    sequence_id: int
    token_ids: list[int]
    past: int
    num_prompt_tokens: int
    is_decode: bool
    blocks: list[int]  # names that sharers have in common, and that are never reused
    checkpoints: tuple[int, ...] = ()  # lengths in (past, end] at which to keep the recurrent state
    sampling: tuple[SamplingMetadata, ...] = ()  # for the tokens that follow its last ones, if any are wanted
    is_whole: bool = False  # it is all that the cache lacked of a new prompt that wants an answer
    num_cached_tokens: int = 0  # of the prompt
    chunk: int = 0  # in a long step, the tokens that all but attention takes at a time

    @property
    def draft(self) -> list[int]:
        """The tokens after a decode's first, which are guesses."""
        return self.token_ids[1:] if self.is_decode else []

    @property
    def end(self) -> int:
        return self.past + len(self.token_ids)
