"""Choosing the next token."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sparse_kv.core import checks


@dataclass
class SamplingParams:
    """Temperature 0 is greedy. `stop` is a string or several; the text ends before the first that appears."""

    temperature: float = 1.0
    max_tokens: int = 64
    ignore_eos: bool = False
    top_p: float = 1.0
    stop: str | Sequence[str] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.ignore_eos = checks.flag("ignore_eos", self.ignore_eos)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above=True)
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
        several = isinstance(self.stop, list | tuple) and all(isinstance(text, str) for text in self.stop)
        if not (several or isinstance(self.stop, str | None)):
            raise TypeError(f"stop is {self.stop!r}, and needs a string or a list of strings")
        if "" in self.stops:
            raise ValueError(f"stop is {self.stop!r}, and needs strings that are not empty")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())


class Draw(NamedTuple):
    """All that decides one token, so that it does not depend on the rest of the batch."""

    temperature: float
    top_p: float
    uniform: float  # in [0, 1)


def sample(logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
    """A token for each row of [draws, vocabulary]."""
    peaks, tokens = logits.max(-1)
    for row, draw in enumerate(draws):
        if draw.temperature:
            tokens[row] = _drawn(logits[row].double() - peaks[row], draw)
    chosen = tokens.where(peaks.isfinite(), -1).tolist()
    if -1 in chosen:
        raise ValueError(f"the model's logits are not finite in {logits.dtype}; try dtype='bfloat16' or 'float32'")
    return chosen


def _drawn(below_peak: torch.Tensor, draw: Draw) -> torch.Tensor:
    weights = (below_peak / max(draw.temperature, sys.float_info.min)).exp()
    if draw.top_p < 1:
        ranked, order = weights.sort(descending=True, stable=True)
        before = ranked.cumsum(0) - ranked
        weights = weights.scatter(0, order, ranked * (before < draw.top_p * ranked.sum()))
    totals = weights.cumsum(0)
    return torch.searchsorted(totals, totals[-1] * draw.uniform, right=True).clamp(max=len(totals) - 1)
