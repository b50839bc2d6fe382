"""How a request's tokens are chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparse_kv.core import checks

MAX_LOGPROBS = 1024


@dataclass
class SamplingParams:
    """A request's sampling settings, as in vLLM. docs/engine.md explains each.

    Temperature 0 is greedy. `stop` is a string or several; the text ends before the first that appears.
    """

    temperature: float = 1.0
    max_tokens: int | None = 64
    ignore_eos: bool = False
    top_p: float = 1.0
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self.temperature = checks.number("temperature", self.temperature, 0)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.ignore_eos = checks.flag("ignore_eos", self.ignore_eos)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above=True)
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, 0, above=True)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.logprobs is not None:
            self.logprobs = checks.integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if not isinstance(self.json_schema, Mapping | None):
            raise TypeError(f"json_schema is a {type(self.json_schema).__name__}, and needs a JSON schema as a dict")
        several = isinstance(self.stop, list | tuple) and all(isinstance(text, str) for text in self.stop)
        if not (several or isinstance(self.stop, str | None)):
            raise TypeError(f"stop is {self.stop!r}, and needs a string or a list of strings")
        if "" in self.stops:
            raise ValueError(f"stop is {self.stop!r}, and needs strings that are not empty")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


class SamplingMetadata(NamedTuple):
    """All that decides one token besides its logits, so that it does not depend on the rest of the batch."""

    params: SamplingParams
    uniform: float  # in [0, 1)
    counts: Mapping[int, int] = {}  # of the generated tokens, for penalties
    prompt_set: np.ndarray | None = None  # the prompt's distinct tokens, for the repetition penalty
    allowed: np.ndarray | None = None  # bool [vocabulary]
    given: int | None = None  # a token of the prompt, which is scored and not chosen
