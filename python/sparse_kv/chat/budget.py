"""The reasoning budget: a limit on the tokens that a model reasons for before it answers."""

import copy
from collections.abc import Callable

import numpy as np

from sparse_kv.chat.formats import Format
from sparse_kv.chat.tokens import Encoder
from sparse_kv.engine.request import Constraint


class ReasoningBudget:
    """A `Constraint` that ends the reasoning after a number of tokens, within the request's other constraint."""

    def __init__(
        self,
        tokens: int,
        format: Format,
        encoder: Encoder,
        decode: Callable[[list[int]], str],
        vocab_size: int,
        *,
        in_reasoning: bool,
        inner: Constraint | None = None,
    ) -> None:
        assert format.reasoning is not None
        self._left, self._in_reasoning, self._inner = tokens, in_reasoning, inner
        self._decode, self._markers, self._vocab_size = decode, set(encoder.markers.values()), vocab_size
        opener, self._closing = (encoder.encode(marker).tolist() for marker in format.reasoning)
        self._opener, self._closer = ("".join(map(self._text, ids)) for ids in (opener, self._closing))
        self._only_first, self._is_over = format.reasons_first, False
        # Where reasoning can open again, the token that would do so, and the text before it: a channel's marker.
        shared = int(format.answer.startswith(decode(opener[:1])))
        self._reopening, self._before_reopening = opener[shared], "".join(map(self._text, opener[:shared]))
        self._recent, self._closed = "", 0  # the latest text, and the closing tokens that were forced

    def allowed(self) -> np.ndarray | None:
        allowed = None if self._inner is None else self._inner.allowed()
        if self._left > 0 or not (self._in_reasoning or self._may_reopen()):
            return allowed
        mask = np.zeros(self._vocab_size, bool)
        mask[self._closing[self._closed] if self._in_reasoning else self._reopening] = True
        mask = mask if self._in_reasoning else ~mask
        if allowed is None:
            return mask
        return both if (both := mask & allowed).any() else allowed  # a grammar first has the character finished

    def advance(self, token_id: int) -> None:
        if self._inner is not None:
            self._inner.advance(token_id)
        if self._is_over and self._only_first:
            return
        self._recent = (self._recent + self._text(token_id)).lstrip()[-256:]
        if not self._in_reasoning:
            self._in_reasoning = self._opener in self._recent
            self._is_over |= self._only_first and not (self._in_reasoning or self._opener.startswith(self._recent))
            self._recent = "" if self._in_reasoning else self._recent
        elif self._closer in self._recent:
            self._in_reasoning, self._is_over, self._recent, self._closed = False, True, "", 0
        else:
            forced = self._left <= 0 and token_id == self._closing[self._closed]
            self._left, self._closed = self._left - 1, (self._closed + forced) % len(self._closing)

    def fork(self) -> "ReasoningBudget":
        other = copy.copy(self)
        other._inner = self._inner and self._inner.fork()
        return other

    def _may_reopen(self) -> bool:
        return self._is_over and not self._only_first and self._recent.endswith(self._before_reopening)

    def _text(self, token_id: int) -> str:
        """A token's text. A marker's differs from the same characters spelled out."""
        return f"\0{token_id}\0" if token_id in self._markers else self._decode([token_id])
