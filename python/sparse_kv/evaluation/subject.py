"""The subject of an evaluation: the engine under one setting, asked as the commands ask it."""

import statistics
from collections.abc import Sequence

import numpy as np
import torch

from sparse_kv.cache.usage import AttentionUsage
from sparse_kv.documents.answering import Document, Progress
from sparse_kv.documents.model import DocumentModel
from sparse_kv.engine.commands import MeasureAttention
from sparse_kv.engine.drafter import Drafter, cut
from sparse_kv.engine.outputs import TokenLogprobs
from sparse_kv.engine.request import Request
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.evaluation.readings import Readings
from sparse_kv.evaluation.settings import Setting
from sparse_kv.evaluation.trials import TOP, Exchange, Predictions, Response, Trial

# Measuring the attention that a step keeps takes a dense pass on the CPU, so it is done for few tokens.
MASS_TOKENS = 32


class _Forced:
    """A constraint that allows only the next of some tokens."""

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        self._tokens, self._vocab_size = tokens, vocab_size

    def allowed(self) -> np.ndarray:
        allowed = np.zeros(self._vocab_size, bool)
        allowed[self._tokens[0]] = True
        return allowed

    def advance(self, token_id: int) -> None:
        self._tokens = self._tokens[1:]

    def fork(self) -> "_Forced":
        return _Forced(self._tokens, self._vocab_size)


class _KnownDrafts(Drafter):
    """Drafts the tokens that will be forced. Each still takes its own selection, and the weights are read less."""

    def __init__(self, tokens: list[int], most: int) -> None:
        super().__init__(np.empty(0, np.int32), most)
        self._known = tokens

    def draft(self, output: list[int], room: int, predict: object) -> list[int]:
        return cut(self._known[len(output) :][: max(0, room)], self.most)


class Subject:
    """An engine that reads a trial's document once, and responds to its exchanges, `parallel` at a time."""

    def __init__(self, model: DocumentModel, setting: Setting, tokens: int, parallel: int = 1) -> None:
        self.engine = model.engine(tokens, max_num_seqs=parallel, **setting.options)
        self._model, self._setting, self._parallel = model, setting, parallel
        self.document = Document(model, self.engine)

    def read(self, trial: Trial, readings: Readings, progress: Progress) -> float:
        """Reads a trial's document, and goes through its turns. Returns the density of the document's prefill."""
        self.engine.reset_prefix_cache()
        self.document = document = Document(self._model, self.engine)
        readings.read(document, trial.document.ids, self._setting, progress)
        density = document.usage.prefill_density
        for turn in trial.turns:
            # A request's last token never goes through the model, so one more is forced.
            self.respond([Exchange("answers", turn.prompt, [*turn.answer, 0])])
            document.read(document.ids + turn.prompt + turn.answer, lambda _: None)
        return density

    def respond(self, exchanges: Sequence[Exchange]) -> list[Response]:
        """Has each prompt answered freely. Its forced tokens then follow the prompt as that request has cached it."""
        responses = list[Response]()
        for first in range(0, len(exchanges), self._parallel):
            group = exchanges[first : first + self._parallel]
            responses += map(Response, self._answers(group), self._predictions(group))
        return responses

    def kept(self, exchange: Exchange) -> tuple[float, int] | None:
        """The share of dense attention and the most tokens that an exchange's first steps keep, if they select."""
        if not self.engine.info.cache.options.sparse:
            return None
        masses, self.document.usage = list[float](), AttentionUsage()
        self.engine.apply(MeasureAttention(lambda _, mass: masses.append(mass.mean().item())))
        try:
            self._predictions([Exchange(exchange.kind, exchange.prompt, exchange.forced[: MASS_TOKENS + 1])])
        finally:
            self.engine.apply(MeasureAttention(None))
        return statistics.fmean(masses), round(self.document.usage.most)

    def _answers(self, exchanges: Sequence[Exchange]) -> list[list[int]]:
        context, requests = self.document.ids, dict[int, Request]()
        for i, exchange in enumerate(exchanges):
            if exchange.prompt:  # which is read here even if it needs no answer
                params = SamplingParams(temperature=0, max_tokens=exchange.answer_tokens or 1)
                requests[i] = self.engine.new_request(self._after(exchange), params, max_cached=len(context))
        for _ in self.document.run(*requests.values()):
            pass
        outputs = (requests[i].output if exchange.answer_tokens else [] for i, exchange in enumerate(exchanges))
        return [[token for token in output if token not in self.engine.eos_token_ids] for output in outputs]

    def _predictions(self, exchanges: Sequence[Exchange]) -> list[Predictions]:
        requests = [self._forcing(exchange) for exchange in exchanges]
        found: dict[int, list[TokenLogprobs]] = {request.id: [] for request in requests}
        for output in self.document.run(*requests):
            found[output.request_id] += output.logprobs or ()
        tables = (torch.from_numpy(np.array([x.top for x in each])) for each in found.values())
        return [Predictions(table[..., 0].long(), table[..., 1].float()) for table in tables]

    def _forcing(self, exchange: Exchange) -> Request:
        """Makes a request that has generated the first forced token already, so that every one takes a decode step."""
        engine, (first, *rest) = self.engine, exchange.forced
        params = SamplingParams(temperature=0, max_tokens=len(exchange.forced), ignore_eos=True, logprobs=TOP)
        request = engine.new_request(self._after(exchange), params, constraint=_Forced(rest, engine.vocab_size))
        request.append(first)
        if request.drafter is not None:
            request.drafter = _KnownDrafts(exchange.forced, engine.plan.draft_tokens)
        return request

    def _after(self, exchange: Exchange) -> np.ndarray:
        return np.array(self.document.ids + exchange.prompt, np.int32)
