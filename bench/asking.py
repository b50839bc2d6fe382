"""Timing questions about a document that an engine holds."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import harness
from rig import Rig
from sparse_kv import SamplingParams
from sparse_kv.attention.batch import Mode
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.request import Request
from sparse_kv.models.probe import run_trial


class Answer(NamedTuple):
    """An answer's tokens, and how long it took."""

    token_ids: list[int]
    first_seconds: float  # from the request to the first token
    tokens_per_second: float  # after that
    steps: int
    step_seconds: list[float]  # of every step, the prompt's too


class Asker:
    """Asks questions about a document that an engine holds."""

    def __init__(self, engine: Engine, before_step: Callable[[Request], None] = lambda _: None) -> None:
        self.engine, self.before_step = engine, before_step
        self.document, self.random = np.empty(0, np.int32), np.random.default_rng(0)

    def ask(self, question: Any, count: int, drafts: bool = False, ignore_eos: bool = False) -> Answer:
        engine, prompt = self.engine, np.concatenate([self.document, np.array(question, np.int32)])
        params, times = SamplingParams(temperature=0, max_tokens=count, ignore_eos=ignore_eos), [time.perf_counter()]
        engine.add(request := engine.new_request(prompt, params, max_cached=len(self.document)))
        request.drafter = request.drafter if drafts else None
        while engine.has_work:
            self.before_step(request)
            outputs = engine.step()
            times.append(time.perf_counter())
        assert outputs[-1].error is None and request.cached_tokens == len(self.document), outputs[-1]
        speed = (len(request.output) - 1) / (times[-1] - times[1] or 1)
        return Answer(request.output, times[1] - times[0], speed, len(times) - 2, np.diff(times).tolist())

    def first_token_seconds(self, tokens: int, mode: Mode | None = None) -> float:
        """Asks with a random piece of the document. A `mode` replaces the engine's own choice."""
        at, backend = self.random.integers(len(self.document) - tokens), self.engine.executor.worker.backend
        with mock.patch.object(backend, "short_mode", lambda *_: mode) if mode else contextlib.nullcontext():
            return self.ask(self.document[at : at + tokens], 3).first_seconds

    def token_seconds(self, tokens: int, drafts: bool = False) -> float:
        """Returns the median time from one token of an answer to the next."""
        return statistics.median(self.ask([1] * 8, tokens, drafts, ignore_eos=True).step_seconds)

    def reading_rate(self, tokens: int) -> float:
        """Returns the tokens a second at which more of the document would be read."""
        return tokens / sum(self.ask(self.random.integers(1000, 100_000, tokens), 1).step_seconds)

    def sent_bytes(self) -> int:
        """Returns the bytes of whole blocks that have crossed the bus to the GPU so far."""
        return self.engine.info.cache.transfer(self.engine.model.device).sent_bytes

    def kernel_milliseconds(self, count: int = 20, drafts: bool = False) -> dict[str, float]:
        """Returns what each kernel adds to a decode step."""
        schedule, before_step = torch.profiler.schedule(wait=15, warmup=2, active=count, repeat=1), self.before_step
        with (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], schedule=schedule) as profile,
            mock.patch.object(self, "before_step", lambda request: (before_step(request), profile.step())),
        ):
            self.token_seconds(count + 24, drafts)
        return {name: 1e3 * seconds / count for name, seconds in harness.kernel_seconds(profile).items()}

    def lengthen(self, length: int) -> None:
        """Extends the document with random tokens, whose rows are random too."""
        engine, more = self.engine, self.random.integers(1000, 100_000, length - len(self.document), np.int32)
        self.document = np.concatenate([self.document, more])
        engine.add(request := engine.new_document(self.document))
        engine._admit()
        assert request.prefix is not None
        own = engine.executor.worker
        sequence, device = own.sequences[request.prefix.id], own.device
        sequence.recurrent = run_trial(own.model, own.spec)[1].read(1)[0] if own.spec.recurrent_layers else {}
        harness.write_random(Rig(own.backend, sequence), length, device, 4096 if own.plan.small_pieces else 32768)
        own.prepare_for_decoding(sequence)
        if own.speculator is not None:
            track = own.speculator.tracks[request.prefix.id]
            harness.write_random(Rig(own.speculator.backend, track.rows), length, device, 4096)
            track.tokens, track.hidden = [], track.hidden[-1:]
        engine.scheduler.update(request, length, (length,) if sequence.recurrent else ())
        engine.abort(request.id)
        engine.step()
