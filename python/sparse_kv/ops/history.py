"""The tokens that a prefill chunk attends: those in the store, and then those of the call itself."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from sparse_kv.ops import prefill
from sparse_kv.ops.prefill import Scoring

Rows = tuple[torch.Tensor, torch.Tensor]  # keys and values, [tokens, kv_heads, head_dim]
Span = tuple[int, int]

# Short runs of chosen blocks are joined up to this many tokens, since every piece costs a merge.
JOINED_TOKENS = 8192


@dataclass
class History:
    k: torch.Tensor  # the call's own, from position `past` on
    v: torch.Tensor
    past: int
    stored: Callable[[int, int], Iterable[torch.Tensor]]  # consecutive [2, tokens, kv_heads, head_dim]

    def rows(self, begin: int, end: int, size: int) -> Iterator[Rows]:
        """Consecutive pieces. The call's own come `size` at a time."""
        for piece in self.stored(begin, min(end, self.past)) if begin < self.past else ():
            yield piece[0], piece[1]
        for first in range(max(begin, self.past), end, size):
            some = slice(first - self.past, min(first + size, end) - self.past)
            yield self.k[some], self.v[some]

    def attend(
        self, q: torch.Tensor, position: int, scoring: Scoring, size: int, spans: Iterable[Span] | None = None
    ) -> torch.Tensor:
        """Causal attention of queries from `position` on. Of the tokens before them they see `spans`, or all."""
        own = slice(position - self.past, position - self.past + len(q))
        total = prefill.attend(q, self.k[own], self.v[own], 0, scoring)
        if spans is None:
            begin = max(0, position - scoring.sliding + 1) if scoring.sliding else 0
            for keys, values in self.rows(begin, position, size):
                total = prefill.merge(total, prefill.attend(q, keys, values, position - begin, scoring))
                begin += len(keys)
        else:
            for keys, values in _joined(rows for span in spans for rows in self.rows(*span, size)):
                total = prefill.merge(total, prefill.attend(q, keys, values, len(keys), scoring))
        return total[0].to(q.dtype)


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
