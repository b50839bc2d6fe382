"""The tokens that a prefill chunk attends: those in the store, and then those of the call itself."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from sparse_kv.ops import prefill
from sparse_kv.ops.pattern import BLOCK, Pattern
from sparse_kv.ops.prefill import AttentionParams, Pairs

Rows = tuple[torch.Tensor, torch.Tensor]  # keys and values, [tokens, kv_heads, head_dim]
Piece = tuple[torch.Tensor, ...]  # keys, or keys and values
Span = tuple[int, int]

# Short runs of chosen blocks are joined up to this many tokens, since every piece costs a merge.
JOINED_TOKENS = 8192


class RunningAttention:
    """The attention of some queries from `position` on: causally over their `own` rows, and then over earlier ones."""

    def __init__(self, q: torch.Tensor, own: Rows, position: int, params: AttentionParams) -> None:
        self.q, self.position, self.params = q, position, params
        self.begin = max(0, position - params.sliding + 1) if params.sliding else 0  # of the rows that they see
        self.total = prefill.attend(q, *own, 0, params)
        self.left_out: Pairs = 0.0  # as a mean over the heads

    def add(self, k: torch.Tensor, v: torch.Tensor, first: int) -> None:
        """Attends the earlier rows from position `first` on."""
        self.total = prefill.merge(self.total, prefill.attend(self.q, k, v, self.position - first, self.params))

    def finish(self) -> torch.Tensor:
        """Returns the output, and frees the float32 sums."""
        out = prefill.finish(self.total, self.params).to(self.q.dtype)
        del self.total
        return out


@dataclass
class History:
    """The keys and values that a prefill call can attend: the stored ones, read in pieces, and the call's own."""

    k: torch.Tensor  # the call's own, from position `past` on
    v: torch.Tensor
    past: int
    stored: Callable[[int, int], Iterable[torch.Tensor]]  # consecutive [2, tokens, kv_heads, head_dim]
    # All of those pieces, of which only the pattern's blocks need be right, or with no pattern only the keys.
    partly_stored: Callable[[int, Pattern | None], Iterable[torch.Tensor]]

    @classmethod
    def of(cls, k: torch.Tensor, v: torch.Tensor) -> "History":
        """Makes a history with nothing stored."""
        return cls(k, v, 0, lambda *_: (), lambda *_: ())

    def rows(self, begin: int, end: int, size: int) -> Iterator[Rows]:
        """Yields the rows of [begin, end) in consecutive pieces. The call's own rows come `size` at a time."""
        for piece in self.stored(begin, min(end, self.past)) if begin < self.past else ():
            yield piece[0], piece[1]
        for first in range(max(begin, self.past), end, size):
            some = slice(first - self.past, min(first + size, end) - self.past)
            yield self.k[some], self.v[some]

    def keys(self, end: int) -> Iterator[torch.Tensor]:
        """Yields the keys up to `end`, in pieces cut between a pattern's blocks."""
        stored = ((piece[0],) for piece in self.partly_stored(self.past, None))
        return (keys for (keys,) in whole_blocks(itertools.chain(stored, [(self.k[: end - self.past],)]), end))

    def all_keys(self, end: int) -> torch.Tensor:
        if not self.past:
            return self.k[:end]
        keys, done = self.k.new_empty(end, *self.k.shape[1:]), 0
        for piece in self.keys(end):
            keys[done : done + len(piece)] = piece
            done += len(piece)
        return keys

    def needed_rows(self, pattern: Pattern) -> Iterator[Rows]:
        """Yields keys and values, cut as in `keys`. Rows that the pattern does not name may be noise."""
        end = pattern.position + pattern.tokens
        stored = ((piece[0], piece[1]) for piece in self.partly_stored(self.past, pattern))
        own = (self.k[: end - self.past], self.v[: end - self.past])
        return ((keys, values) for keys, values in whole_blocks(itertools.chain(stored, [own]), end))

    def attend(
        self, q: torch.Tensor, position: int, params: AttentionParams, size: int, spans: Iterable[Span] | None = None
    ) -> torch.Tensor:
        """Attends causally from `position` on, `size` queries at a time. They see the earlier `spans`, or all."""
        if spans is None:
            parts = zip(q.split(size), itertools.count(position, size), strict=False)
            return self.attend_together(
                [RunningAttention(x, self.own(at, len(x)), at, params) for x, at in parts], size
            )
        running = RunningAttention(q, self.own(position, len(q)), position, params)
        for keys, values in _joined(rows for span in spans for rows in self.rows(*span, size)):
            running.add(keys, values, position - len(keys))
        return running.finish()

    def own(self, position: int, count: int) -> Rows:
        some = slice(position - self.past, position - self.past + count)
        return self.k[some], self.v[some]

    def attend_together(self, parts: Sequence[RunningAttention], size: int) -> torch.Tensor:
        """Finishes the attention of consecutive queries. Each stored row is read, and crosses a bus, once for all."""
        first = parts[0].begin
        for keys, values in self.rows(first, parts[-1].position, size):
            for part in parts:
                begin, end = max(first, part.begin), min(first + len(keys), part.position)
                if begin < end:
                    part.add(keys[begin - first : end - first], values[begin - first : end - first], begin)
            first += len(keys)
        outputs = [part.finish() for part in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def whole_blocks(pieces: Iterable[Piece], end: int, size: int = BLOCK) -> Iterator[Piece]:
    """Cuts pieces that have `end` tokens in all again, between blocks."""
    left: Piece = ()
    for piece in pieces:
        end -= len(piece[0])
        if left:
            piece = tuple(torch.cat(pair) for pair in zip(left, piece, strict=True))
        cut = len(piece[0]) // size * size if end else len(piece[0])
        left = tuple(x[cut:] for x in piece) if cut < len(piece[0]) else ()
        if cut:
            yield tuple(x[:cut] for x in piece)


def _joined(pieces: Iterable[Rows]) -> Iterator[Rows]:
    held: list[Rows] = []
    tokens = 0
    for piece in pieces:
        held.append(piece)
        tokens += len(piece[0])
        if tokens >= JOINED_TOKENS:
            yield _cat(held)
            held, tokens = [], 0
    if held:
        yield _cat(held)


def _cat(pieces: list[Rows]) -> Rows:
    return pieces[0] if len(pieces) == 1 else (torch.cat([k for k, _ in pieces]), torch.cat([v for _, v in pieces]))
