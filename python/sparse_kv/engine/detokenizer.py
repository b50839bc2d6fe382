"""Turning generated tokens into text as they come."""

from collections.abc import Sequence
from typing import Any


class Detokenizer:
    """Gives out one answer's text in whole characters, and ends it before the first stop string.

    It needs only `decode`, since not every tokenizer of transformers has a backend that DecodeStream could take.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str], skip_special_tokens: bool) -> None:
        self._tokenizer, self._stops, self._skip = tokenizer, stops, skip_special_tokens
        # A token's text can depend on the one before, so the latest that were given out are decoded again.
        self._context: list[int] = []
        self._pending: list[int] = []  # that end inside a character
        self._given = 0  # characters of theirs that are whole, and have been passed on
        self._held = ""  # what may be the start of a stop string
        self.stop_string: str | None = None

    def add(self, token_ids: Sequence[int], last: bool) -> str:
        """Returns the text that new tokens complete. After the `last` ones, nothing is held back."""
        self._pending += token_ids
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        # With byte fallback, a run of bytes that is cut short decodes to replacement characters from its start.
        new = after[len(before) :] if after.startswith(before) else self._decode(self._pending)
        whole = new if last else new.rstrip("\ufffd")
        text, self._given = self._held + whole[self._given :], max(self._given, len(whole))
        if new and whole == new:
            self._context, self._pending, self._given = self._pending, [], 0
        found = [(text.index(stop), stop) for stop in self._stops if stop in text]
        if found:
            end, self.stop_string = min(found)
            return text[:end]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._skip) if token_ids else ""
