"""A document in the engine's prefix cache, and answers to questions about it."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparse_kv.cache.usage import AttentionUsage
from sparse_kv.chat.events import TextDelta
from sparse_kv.core import interrupts
from sparse_kv.documents.model import DocumentModel
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.request import Request
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.engine.step_loop import StepLoop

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


class Document:
    """A document's tokens, which an engine has read or loaded."""

    def __init__(self, model: DocumentModel, engine: Engine) -> None:
        self.model, self.engine = model, engine
        self.ids: list[int] = []
        self.seconds = 0.0  # to read or load it
        self.read_tokens = 0  # that went through the model
        self.usage = AttentionUsage()

    def read(self, ids: list[int], progress: Progress, boundaries: Iterable[int] = (), until: float = math.inf) -> None:
        """Reads on from the tokens that it has, which must begin these. What is read stays, however the call ends.

        It stops after the chunk in which `time.monotonic` passes `until`. `boundaries` are Engine.new_document's.
        """
        start, done, request = time.perf_counter(), len(self.ids), self.engine.new_document(ids, boundaries)

        def reach(tokens: int) -> None:
            nonlocal done
            progress(max(0, tokens - done))
            done = max(done, tokens)

        def between_layers() -> None:
            if self.engine.plan.long_step_tokens:  # such a step can take minutes
                reach(self.engine.tokens_read(request))

        try:
            with interrupts.polling(between_layers), contextlib.closing(self.run(request)) as outputs:
                for output in outputs:
                    reach(output.computed_tokens)
                    if time.monotonic() >= until:
                        break
        finally:
            self.ids = ids[: max(request.computed, len(self.ids))]
            self.read_tokens += request.computed - request.cached_tokens
            self.seconds += time.perf_counter() - start

    def load(self, path: str, start_of: np.ndarray | None = None) -> None:
        """Loads a saved document, or only as much of it as can begin the tokens `start_of`."""
        start = time.perf_counter()
        self.ids = self.engine.load_prefix(path, start_of).tolist()
        self.seconds = time.perf_counter() - start

    def save(self, path: str, notes: Mapping[str, Any]) -> None:
        self.engine.save_prefix(path, self.ids, notes)

    def answer(self, question: str, params: SamplingParams, write: Write, history: list[int] | None = None) -> Answer:
        """Answers a question. `history` has the tokens of the earlier turns, and gets this one's once it is whole.

        A model that reasons although it is asked not to gets half of the tokens for that, and only its answer is shown.
        """
        earlier, prompt = history or [], self.model.chat
        asked = prompt.follow_up(question) if earlier else prompt.question(question)
        parser, budget = prompt.answer_parser((params.max_tokens or self.model.context) // 2, self.engine.vocab_size)
        # Nothing of another question is reused, so that an answer does not depend on the ones before it.
        request = self.engine.new_request(
            self.ids + earlier + asked,
            params,
            constraint=budget,
            skip_special_tokens=parser is None,
            max_cached=len(self.ids) + len(earlier),
        )
        text, times = "", []
        for output in self.run(request):
            if output.token_ids:
                times.append(time.perf_counter())
                events = [TextDelta(output.text)] if parser is None else parser.feed(output)
                write(new := "".join(event.text for event in events if isinstance(event, TextDelta)))
                text += new
        finished = output.finish_reason == "stop"
        tokens = request.output[:-1] if finished else request.output
        if history is not None:
            history += asked + tokens
        return Answer(question, text.strip(), tokens, finished, len(times) - 1, times[-1] - times[0])

    def run(self, *requests: Request) -> Generator[RequestOutput, None, None]:
        """Yields the outputs of requests until all have ended, and raises the first error."""
        with contextlib.closing(StepLoop(self.engine).run(*requests)) as outputs:
            for output in outputs:
                self.usage += output.usage or AttentionUsage()
                yield output


def tokens_per_second(answers: list[Answer]) -> float:
    return sum(each.steps for each in answers) / (sum(each.seconds for each in answers) or 1.0)
