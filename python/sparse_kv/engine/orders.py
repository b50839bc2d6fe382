"""What the scheduler tells the runners: plain data, which can be sent to other processes."""

from typing import NamedTuple

from sparse_kv.engine.sampling import Draw


class Open(NamedTuple):
    """Starts a sequence, with the first `length` tokens of another."""

    request_id: int
    source: int | None
    length: int


class Keep(NamedTuple):
    """A sequence will not run again, and only its first `length` tokens stay, for others to share."""

    request_id: int
    length: int
    freed: list[int]  # blocks that nothing holds any more


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    request_id: int
    token_ids: list[int]
    past: int
    num_prompt_tokens: int
    blocks: list[int]  # names that sharers have in common, and that are never reused
    draw: Draw | None  # None while the prompt goes on

    @property
    def end(self) -> int:
        return self.past + len(self.token_ids)

    @property
    def is_decode(self) -> bool:
        return self.past >= self.num_prompt_tokens


# Fills a batch up to the size of a graph.
PADDING = Chunk(-1, [0], 0, 0, [], None)
