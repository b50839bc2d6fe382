"""Answering questions about a document that is in a cache."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TextStreamer

from sparse_kv.tools.model import Model

Step = Callable[[torch.Tensor], torch.Tensor]
Write = Callable[[str], None]


@dataclass
class Answer:
    question: str
    text: str
    tokens: int
    finished: bool  # it ended by itself, and not at the limit
    steps: int  # decode steps, which give every token but the first
    seconds: float  # in those steps


class _Stream(TextStreamer):
    """Passes text on in whole words, since a token can end inside a character."""

    def __init__(self, tokenizer: Any, write: Write) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


def answer(model: Model, cache: Any, step: Step, question: str, limit: int, write: Write) -> Answer:
    """Greedily, after the document in `cache`, which is left as it was."""
    length = cache.get_seq_length()
    try:
        return _reply(model, cache, step, question, model.chat.question(question), limit, write)[0]
    finally:
        cache.crop(length - cache.get_seq_length())


def _reply(
    model: Model, cache: Any, step: Step, question: str, ids: list[int], limit: int, write: Write
) -> tuple[Answer, list[int]]:
    """Also returns the answer's tokens that the model has not read: the last one, if it stopped at the limit."""
    tokenizer, ends = model.chat.tokenizer, model.weights.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    stream, times = _Stream(tokenizer, write), []
    tokens: list[int] = []
    token = model.read(cache, ids).argmax(-1, keepdim=True)
    while int(token) not in stops:
        tokens.append(int(token))
        stream.put(torch.tensor(tokens[-1:]))
        if len(tokens) == limit:
            break
        start = time.perf_counter()
        token = step(token).argmax(-1, keepdim=True).cpu()
        times.append(time.perf_counter() - start)
    stream.end()
    text = tokenizer.decode(tokens, skip_special_tokens=True).strip()
    return Answer(question, text, len(tokens), int(token) in stops, len(times), sum(times)), tokens[len(times) :]


class Conversation:
    """Questions about the document in a cache, each of which sees the earlier ones and their answers."""

    def __init__(self, model: Model, cache: Any, step: Step, limit: int) -> None:
        self._model, self._cache, self._step, self._limit = model, cache, step, limit
        self._document = self._end = cache.get_seq_length()
        self._unread: list[int] = []
        if cache._session.states.layers:  # recurrent layers keep longest the places that they have been rewound to
            answer(model, cache, step, "?", 1, lambda _: None)

    def has_room(self, question: str) -> bool:
        return self._end + len(self._ids(question)) + self._limit <= self._model.context

    def forget(self) -> None:
        """Goes back to the document alone."""
        self._end, self._unread = self._document, []

    def ask(self, question: str, write: Write) -> Answer:
        """A turn that is interrupted does not count."""
        self._cache.truncate(self._end)
        reply, unread = _reply(self._model, self._cache, self._step, question, self._ids(question), self._limit, write)
        self._end, self._unread = self._cache.get_seq_length(), unread
        return reply

    def _ids(self, question: str) -> list[int]:
        chat = self._model.chat
        return chat.question(question) if self._end == self._document else self._unread + chat.follow_up(question)


def tokens_per_second(answers: list[Answer]) -> float:
    return sum(each.steps for each in answers) / (sum(each.seconds for each in answers) or 1.0)
