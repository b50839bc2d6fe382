"""Constrained decoding, by llguidance."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.hf
import numpy as np

from sparse_kv.chat.grammar import cause_of
from sparse_kv.core.memory import trim_heap

LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # verbose errors quote the answer so far


class GrammarConstraint:
    """The engine's `Constraint` for one request: only tokens that keep the answer within a grammar."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, grammar: str, vocab_size: int) -> None:
        self._matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
        self._vocab_size = vocab_size
        self.allowed()  # a grammar that is wrong or too costly fails here, before the request runs

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def advance(self, token_id: int) -> None:
        if not self._matcher.is_stopped():  # under ignore_eos, end tokens go on coming
            self._matcher.consume_token(token_id)
        self._check()

    def fork(self) -> "GrammarConstraint":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {cause_of(self._matcher.get_error())}")


class Vocabulary:
    """A tokenizer as llguidance needs it. Building that takes about a second, so it waits for the first use."""

    def __init__(self, tokenizer: Any, eos_token_ids: Sequence[int], vocab_size: int) -> None:
        self._source, self._eos, self._size = tokenizer, list(eos_token_ids), vocab_size

    @functools.cached_property
    def tokenizer(self) -> llguidance.LLTokenizer:
        tokenizer = llguidance.hf.from_tokenizer(self._source, max(self._size, len(self._source)), self._eos or None)
        trim_heap()  # building it leaves hundreds of megabytes behind
        return tokenizer

    def constraint(self, grammar: str) -> GrammarConstraint:
        if not self._eos:
            raise ValueError("a schema or a tool choice needs a model with an end token, and this one has none")
        return GrammarConstraint(self.tokenizer, grammar, self._size)
