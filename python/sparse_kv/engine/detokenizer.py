"""Turning generated tokens into text as they come."""

import functools
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import tokenizers
from tokenizers.decoders import Decoder, DecodeStream

CONTEXT_TOKENS = 4  # of the prompt, since a token's text can depend on those before it


class Detokenizer:
    """Gives out one answer's text in whole characters, and ends it before the first stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], skip_special_tokens: bool, prompt: Any = ()) -> None:
        self._backend, self._stops, self._skip = _backend_of(tokenizer), stops, skip_special_tokens
        # A stream that began inside a character would give out the prompt's text too.
        whole = (int(token) for token in reversed(prompt) if "\ufffd" not in self._decode([token]))
        self._stream = DecodeStream([*itertools.islice(whole, CONTEXT_TOKENS)][::-1], self._skip)
        self._pending: list[int] = []  # tokens that end inside a character
        self._held = ""  # what may be the start of a stop string
        self.stop_string: str | None = None

    def add(self, token_ids: Sequence[int], last: bool) -> str:
        """Returns the text that new tokens complete. After the `last` ones, nothing is held back."""
        text = self._held + "".join(map(self._step, token_ids)) + (self._decode(self._pending) if last else "")
        found = [(text.index(stop), stop) for stop in self._stops if stop in text]
        if found:
            end, self.stop_string = min(found)
            return text[:end]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]

    def _step(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # with byte fallback, one invalid byte changes the text of the whole run before it
            text, self._stream = self._decode(self._pending), DecodeStream([token], self._skip)
        if text is not None:
            self._pending = []
        return text or ""

    def _decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=self._skip)


@functools.lru_cache(maxsize=1)
def _backend_of(tokenizer: Any) -> tokenizers.Tokenizer:
    """Returns the tokenizer that DecodeStream takes. One that is written in Python, as BioGPT's is, gets a wrapper."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.backend_tokenizer
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(tokenizer.get_vocab()))
    backend.add_special_tokens(tokenizer.all_special_tokens)
    backend.decoder = Decoder.custom(SimpleNamespace(decode_chain=lambda x: [tokenizer.convert_tokens_to_string(x)]))
    return backend
