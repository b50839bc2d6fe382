"""Reading a document once, and answering questions on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TextStreamer

from sparse_kv.tools.model import Model

Step = Callable[[torch.Tensor], torch.Tensor]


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

    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


def answer(model: Model, cache: Any, step: Step, question: str, limit: int, write: Callable[[str], None]) -> Answer:
    """Greedily, after the document in `cache`, which is left as it was."""
    length, tokenizer = cache.get_seq_length(), model.chat.tokenizer
    ends = model.weights.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    stream, times = _Stream(tokenizer, write), []
    tokens: list[int] = []
    try:
        token = model.read(cache, model.chat.question(question)).argmax(-1, keepdim=True)
        while int(token) not in stops:
            tokens.append(int(token))
            stream.put(torch.tensor(tokens[-1:]))
            if len(tokens) == limit:
                break
            start = time.perf_counter()
            token = step(token).argmax(-1, keepdim=True).cpu()
            times.append(time.perf_counter() - start)
        stream.end()
    finally:
        cache.crop(length - cache.get_seq_length())
    text = tokenizer.decode(tokens, skip_special_tokens=True).strip()
    return Answer(question, text, len(tokens), int(token) in stops, len(times), sum(times))


def tokens_per_second(answers: list[Answer]) -> float:
    return sum(each.steps for each in answers) / (sum(each.seconds for each in answers) or 1.0)
