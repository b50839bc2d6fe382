"""Text to tokens: users' text stays text, and a long text is tokenized once."""

import bisect
import itertools
import re
import secrets
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers

from sparse_kv.engine.request import ContextLengthError

CACHE_BYTES = 64 << 20
CHUNK = 8192  # characters between cuts
CONTEXT = 256  # characters on each side of a chunk that are tokenized with it
ENTRY_BYTES = 700  # of Python's objects around a cached chunk
WORD_END = re.compile(r"\w\W")
SURROGATE = re.compile("[\ud800-\udfff]")


class _Chunk(NamedTuple):
    """The tokens that start in a stretch of text, and the first (id, offset) pairs from its start and from its end."""

    ids: np.ndarray
    head: list[tuple[int, int]]
    beyond: list[tuple[int, int]]


def _copy(source: Tokenizer) -> Any:
    """Copies a tokenizer without its padding, truncation and post-processor, which may trim offsets.

    The two share their vocabulary, since a deep copy of a large one takes 200 MB.
    """
    other = Tokenizer(source.model)
    other.normalizer, other.pre_tokenizer, other.decoder = source.normalizer, source.pre_tokenizer, source.decoder
    other.add_tokens([token for _, token in sorted(source.get_added_tokens_decoder().items())])
    return other


class Encoder:
    """A thread-safe copy of a tokenizer that keeps escaped markers as text, and remembers chunks of long texts.

    A marker is a token that gives a conversation its structure. `escape` breaks one with a run of digits. The copy
    deletes that run in its normalizer, which runs after it has looked for markers.
    """

    def __init__(self, tokenizer: Any, cache_bytes: int = CACHE_BYTES) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("this needs a model with a tokenizer of the tokenizers library (a tokenizer.json)")
        self._backend = backend = _copy(tokenizer.backend_tokenizer)
        template = str(tokenizer.chat_template or "")
        added = {i: x for i, x in backend.get_added_tokens_decoder().items() if _is_marker(x, template)}
        self.markers = {token.content: i for i, token in added.items()}
        self.special = {i: token.content for i, token in added.items() if token.special}
        self._break = f"{secrets.randbelow(10**20):020}"  # digits pass unchanged through a template's filters
        starts = itertools.groupby(sorted(self.markers), lambda marker: marker[0])
        first_characters = [f"{re.escape(first)}(?={_trie(x[1:] for x in group)})" for first, group in starts]
        self._marker_start = re.compile("|".join(first_characters) or "(?!)")

        for x in added.values():
            if x.normalized:
                flags = {name: getattr(x, name) for name in ("single_word", "lstrip", "rstrip", "special")}
                backend.add_tokens([AddedToken(x.content, normalized=False, **flags)])
        steps = [normalizers.Replace(self._break, ""), tokenizer.backend_tokenizer.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

        self._chunks: OrderedDict[tuple[str, int, int], _Chunk] = OrderedDict()
        self._lock, self._max_bytes, self.cached_bytes = threading.Lock(), cache_bytes, 0

    def escape(self, value: Any) -> Any:
        """A string, or JSON data, in which `encode` will find no markers."""
        if isinstance(value, str):
            return self._marker_start.sub(rf"\g<0>{self._break}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str, limit: int | None = None) -> np.ndarray:
        """The int32 tokens of `text`, with no BOS added. Gives up on a text of more than twice `limit` tokens.

        The text is cut into overlapping chunks. A cut stands only at a word's end, where the tokenizer starts afresh,
        and only if the chunks on both sides agree on the tokens there.
        """
        grid = range(CHUNK, len(text) - 2 * CONTEXT, CHUNK)
        words = [WORD_END.search(text, at, at + CONTEXT) for at in grid]
        cuts = [word.start() + 1 if word else at for at, word in zip(grid, words, strict=True)]
        word_ends = {word.start() + 1 for word in words if word}
        while True:
            chunks, count = [], 0
            for start, end in itertools.pairwise([0, *cuts, len(text)]):
                chunks.append(self._chunk(text, start, end))
                count += len(chunks[-1].ids)
                if limit is not None and count > 2 * limit and end < len(text):
                    message = f"the prompt has over {count} tokens, and needs to fit in max_model_len ({limit})"
                    raise ContextLengthError(message, count, limit)
            seams = zip(cuts, itertools.pairwise(chunks), strict=True)
            sound = [cut for cut, (left, right) in seams if cut in word_ends and left.beyond == right.head]
            if sound == cuts:
                return np.concatenate([chunk.ids for chunk in chunks])
            cuts = sound

    def _chunk(self, text: str, start: int, end: int) -> _Chunk:
        first = max(start - CONTEXT, 0)
        key = text[first : end + CONTEXT], start - first, end - first
        with self._lock:
            if key in self._chunks:
                self._chunks.move_to_end(key)
                return self._chunks[key]
        chunk = self._tokenize(*key)
        with self._lock:
            if self._chunks.setdefault(key, chunk) is chunk:
                self.cached_bytes += _size(key[0], chunk)
            while self.cached_bytes > self._max_bytes:
                (window, _, _), oldest = self._chunks.popitem(last=False)
                self.cached_bytes -= _size(window, oldest)
        return chunk

    def _tokenize(self, window: str, start: int, end: int) -> _Chunk:
        window = SURROGATE.sub("\ufffd", window)  # what JavaScript leaves when it cuts a string inside a character
        (encoding,) = self._backend.encode_batch([window], add_special_tokens=False)  # encode would hold the GIL
        ids = encoding.ids

        def offset(index: int) -> int:
            return encoding.token_to_chars(index)[0]

        def seam(index: int, cut: int) -> list[tuple[int, int]]:
            return [(ids[i], offset(i) - cut) for i in range(index, min(index + 2, len(ids)))]

        low = bisect.bisect_left(range(len(ids)), start, key=offset)
        high = len(ids) if end == len(window) else bisect.bisect_left(range(len(ids)), end, key=offset)
        return _Chunk(np.array(ids[low:high], np.int32), seam(low, start), seam(high, end))


def _size(window: str, chunk: _Chunk) -> int:
    return sys.getsizeof(window) + chunk.ids.nbytes + ENTRY_BYTES


def _is_marker(token: AddedToken, template: str) -> bool:
    """Whether an added token is structure. <think> is often not special, while <b> is ordinary text."""
    text = token.content
    tag = re.fullmatch(r"[<\[].+[>\]]", text) and (text in template or re.search(r"\||think|tool", text))
    return len(text) > 1 and bool(token.special or tag)


def _trie(words: Iterable[str]) -> str:
    """A regex that finds any of the sorted `words`. A plain alternation would try a thousand reserved tokens."""
    words = list(words)
    if "" in words:
        return ""
    groups = itertools.groupby(words, lambda word: word[0])
    return f"(?:{'|'.join(re.escape(first) + _trie(word[1:] for word in group) for first, group in groups)})"
