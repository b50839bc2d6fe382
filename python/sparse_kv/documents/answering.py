"""A document in the engine's prefix cache, and answers to questions about it."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sparse_kv.cache.io.model_file import ModelFile
from sparse_kv.cache.io.tensor_file import Reader
from sparse_kv.cache.usage import AttentionUsage
from sparse_kv.documents.model import Model
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.request import Request
from sparse_kv.engine.sampling import SamplingParams

Progress = Callable[[int], None]  # told how many more tokens are done
Write = Callable[[str], None]


@dataclass
class Answer:
    """A question's answer, and the time that it took."""

    question: str
    text: str
    token_ids: list[int]  # without the end token
    finished: bool  # it ended by itself, and not at the limit
    steps: int  # the tokens after the first
    seconds: float  # that those took


class Index(NamedTuple):
    """What the header of a file from `sparse-kv index` says."""

    model: str
    tokens: int
    kv_type: str
    long_rope: bool
    quantization: str | None

    @classmethod
    def of(cls, path: str) -> "Index":
        with Reader(path) as reader, reader.parsing():
            if "model" not in reader.facts.get("notes", {}):
                raise reader.refusal("is a saved cache, but not one of a document that sparse-kv index has read")
            file = ModelFile(reader)
            return cls(
                str(file.info.notes["model"]),
                file.position,
                file.storage["kv_type"],
                file.info.long_rope,
                reader.facts.get("quantization"),
            )


class Document:
    """A document's tokens, which an engine has read or loaded."""

    def __init__(self, model: Model, engine: Engine) -> None:
        self.model, self.engine = model, engine
        self.ids: list[int] = []
        self.seconds = 0.0  # to read or load it
        self.usage = AttentionUsage()

    def read(self, ids: list[int], progress: Progress) -> None:
        start, done = time.perf_counter(), 0
        for output in self._run(self.engine.new_document(ids)):
            progress(output.computed_tokens - done)
            done = output.computed_tokens
        self.ids, self.seconds = ids, time.perf_counter() - start

    def load(self, path: str) -> None:
        start = time.perf_counter()
        self.ids = self.engine.load_prefix(path).tolist()
        self.seconds = time.perf_counter() - start

    def save(self, path: str) -> None:
        name = self.model.name
        self.engine.save_prefix(path, self.ids, {"model": os.path.abspath(name) if os.path.isdir(name) else name})

    def answer(self, question: str, limit: int, write: Write, history: list[int] | None = None) -> Answer:
        """Answers greedily. `history` has the tokens of the earlier turns, and gets this one's once it is whole."""
        earlier, prompt = history or [], self.model.chat
        asked = prompt.follow_up(question) if earlier else prompt.question(question)
        # Nothing of another question is reused, so that an answer does not depend on the ones before it.
        request = self.engine.new_request(
            self.ids + earlier + asked,
            SamplingParams(temperature=0, max_tokens=limit),
            skip_special_tokens=True,
            max_cached=len(self.ids) + len(earlier),
        )
        text, times = "", []
        for output in self._run(request):
            if output.token_ids:
                times.append(time.perf_counter())
                write(output.text)
                text += output.text
        finished = output.finish_reason == "stop"
        tokens = request.output[:-1] if finished else request.output
        if history is not None:
            history += asked + tokens
        return Answer(question, text.strip(), tokens, finished, len(times) - 1, times[-1] - times[0])

    def _run(self, request: Request) -> Iterator[RequestOutput]:
        engine = self.engine
        try:
            engine.add(request)
            while engine.has_work:
                engine.step()
                while engine.outputs:
                    if (output := engine.outputs.popleft()).error is not None:
                        raise output.error
                    self.usage += output.usage or AttentionUsage()
                    yield output
        finally:
            engine.abort(request.id)
            engine.outputs.clear()


def tokens_per_second(answers: list[Answer]) -> float:
    return sum(each.steps for each in answers) / (sum(each.seconds for each in answers) or 1.0)
