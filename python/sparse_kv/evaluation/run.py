"""Scores settings against dense attention on the same prefill.

The document is prefilled once, densely and unquantized, and its keys and values are copied into each setting's cache.
So are the questions', unless the setting is one of the commands': then it reads them itself, as the engine would.
Everything that is scored is teacher-forced through that cache's decode path, one step per token. A case counts when
each of its tokens is the most likely one, which is when greedy decoding writes it. For a prefill policy or quantized
weights, the document and the questions are prefilled again, under those.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from sparse_kv.core.options import FORMAT_OF
from sparse_kv.documents.answering import Progress
from sparse_kv.documents.model import Model
from sparse_kv.evaluation.forcing import ForcedCache
from sparse_kv.evaluation.readings import Readings, prefill
from sparse_kv.evaluation.settings import Setting
from sparse_kv.evaluation.tasks import Document, Question, make_turns
from sparse_kv.models.forward import logits
from sparse_kv.policies.base import SparsePolicy

FORCED_AT_ONCE = 256
WRITING_TASK = "Write a long, detailed summary of the document."


@dataclass
class Case:
    """One thing that a question asks for, and whether greedy decoding writes it."""

    task: str
    depth: float | None
    right: bool


@dataclass
class Drift:
    """The distance from dense attention, summed over teacher-forced tokens."""

    tokens: int = 0
    kl: float = 0.0
    agreed: int = 0


@dataclass
class Result:
    """The scores of one setting on documents of one length."""

    length: int
    selector: str
    budget: int | None
    kv_type: str
    extend_tokens: int = 1
    cases: list[Case] = field(default_factory=list)
    drift: dict[str, Drift] = field(
        default_factory=lambda: {kind: Drift() for kind in ("answers", "text", "generation")}
    )
    mass: list[float] = field(default_factory=list)  # per document: the attention kept on its text
    density: list[float] = field(default_factory=list)  # per document, of a sparse prefill


@dataclass
class _Segment:
    """What follows the document: a prompt, and then tokens to force."""

    kind: str
    prompt: list[int]
    forced: list[int]
    question: Question | None = None
    spans: list[slice] = field(default_factory=list)  # of each case among the predicted tokens
    dense: torch.Tensor = field(default_factory=lambda: torch.empty(0))  # log-probabilities

    @property
    def scored(self) -> list[slice]:
        return self.spans or [slice(None)]


@dataclass
class _Reading:
    """Caches that hold the document, then that with each turn's prompt and answer, then with each segment's prompt."""

    model: Model
    policy: SparsePolicy | None
    document: ForcedCache
    turns: list[ForcedCache]
    prompts: list[ForcedCache]

    @property
    def end(self) -> ForcedCache:
        return (self.turns or [self.document])[-1]


class Trial:
    """Scores settings on one document, which is prefilled densely, and again for each policy or quantization."""

    def __init__(
        self,
        model: Model,
        readings: Readings,
        document: Document,
        generated: int,
        seed: int,
        progress: Progress,
        turns: int = 0,
    ) -> None:
        self._model, self._readings, self._document = model, readings, document
        self._like = torch.empty(0, dtype=model.weights.dtype, device=model.device)
        self._turns = make_turns(model.chat, document, turns, seed)
        self._progress = progress
        self._densely = self._converse(readings, None)
        self._segments = [self._answer(question) for question in document.questions]
        if document.continuation and not turns:
            self._segments.append(_Segment("text", [], document.continuation))
        if generated:
            self._segments.append(self._generation(generated, seed))
        self._latest = self._ask(self._densely)
        for segment, cache in zip(self._segments, self._densely.prompts, strict=True):
            segment.dense = _force(model, copy.deepcopy(cache), segment.forced)

    def score_dense(self, result: Result) -> None:
        for segment in self._segments:
            self._record(result, segment, segment.dense)

    def score(self, setting: Setting, result: Result) -> None:
        readings = self._readings if setting.quantization is None else self._readings.quantized(setting.quantization)
        model, known = readings.model, (self._densely, self._latest)
        reading = next((x for x in known if x.model is model and x.policy is setting.prefill), None)
        if reading is None:
            known, self._latest = (self._densely,) * 2, self._densely  # which frees the one before
            reading = self._latest = self._ask(self._converse(readings, setting.prefill))
        if setting.prefill is not None:
            result.density.append(reading.document.stats()["prefill_density"])
        document = ForcedCache(self._model.config, threads_num=self._model.threads, **setting.options)
        document.take_from(reading.document, self._like)
        for turn, prompt in zip(self._turns, reading.turns[::2], strict=True):
            self._read_prompt(model, setting, document, turn.prompt, prompt)
            document.force_steps()
            prefill(model, document, turn.answer)
            document.force_steps(on=False)
        for segment, prompt in zip(self._segments, reading.prompts, strict=True):
            cache = copy.deepcopy(document)
            self._read_prompt(model, setting, cache, segment.prompt, prompt)
            masses = cache.force_steps(measure=segment.kind == "text")
            self._record(result, segment, _force(model, cache, segment.forced))
            if masses:
                result.mass.append(torch.stack(masses).mean().item())
                if setting.budget is None:  # a policy has none, so this is what it took
                    result.budget = max(result.budget or 0, round(cache.stats()["max_tokens_attended"]))

    def _read_prompt(
        self, model: Model, setting: Setting, cache: ForcedCache, prompt: list[int], read: ForcedCache
    ) -> None:
        """Adds a prompt to a setting's cache: by its own attention, or from a cache that has `read` it."""
        if prompt and setting.reads_questions:
            prefill(model, cache, prompt)
        else:
            cache.take_from(read, self._like)

    def _converse(self, readings: Readings, policy: SparsePolicy | None) -> _Reading:
        """Reads the document and the turns."""
        caches = [readings.read(self._document.ids, policy, self._progress)]
        for ids in (part for turn in self._turns for part in (turn.prompt, turn.answer)):
            caches.append(_after(readings.model, caches[-1], ids)[0])
        return _Reading(readings.model, policy, caches[0], caches[1:], [])

    def _ask(self, reading: _Reading) -> _Reading:
        """Adds the segments' prompts to a reading."""
        model, end = reading.model, reading.end
        reading.prompts = [_after(model, end, x.prompt)[0] if x.prompt else end for x in self._segments]
        return reading

    def _answer(self, question: Question) -> _Segment:
        chat, text, forced, spans = self._model.chat, "", [], []
        for lead, case in question.answer:
            first = len(chat.encode(text + lead))
            text += lead + case
            forced = chat.encode(text)
            spans.append(slice(first - 1, len(forced) - 1))
        return _Segment(
            "answers", (chat.follow_up if self._turns else chat.question)(question.text), forced, question, spans
        )

    def _generation(self, count: int, seed: int) -> _Segment:
        """Has the dense model write `count` tokens. They are sampled, since small models loop when greedy."""
        chat = self._model.chat
        prompt = chat.follow_up(WRITING_TASK) if self._turns else chat.encode(f"\n\n{WRITING_TASK}") + chat.after
        cache, scores = _after(self._model, self._densely.end, prompt)
        writer = ForcedCache(self._model.config, None, FORMAT_OF[self._like.dtype])
        writer.take_from(cache, self._like)
        step, random, tokens = writer.capture(self._model.weights), torch.Generator().manual_seed(seed), []
        while True:
            scores = scores.float().cpu().index_fill(1, torch.tensor(chat.tokenizer.all_special_ids), -torch.inf)
            tokens.append(torch.multinomial((scores / 0.8).softmax(-1), 1, generator=random))
            if len(tokens) > count:
                return _Segment("generation", prompt, [int(token) for token in tokens])
            scores = step(tokens[-1])

    def _record(self, result: Result, segment: _Segment, got: torch.Tensor) -> None:
        drift, wanted = result.drift[segment.kind], torch.tensor(segment.forced[1:])
        for span in segment.scored:
            dense, ours = segment.dense[span], got[span]
            drift.tokens += len(ours)
            drift.kl += (dense.exp() * (dense - ours)).sum(dtype=torch.float64).item()
            drift.agreed += int((dense.argmax(-1) == ours.argmax(-1)).sum())
            if question := segment.question:
                right = bool((ours.argmax(-1) == wanted[span]).all())
                result.cases.append(Case(question.task, self._document.depths.get(question.fact), right))


def _after(model: Model, document: ForcedCache, prompt: list[int]) -> tuple[ForcedCache, torch.Tensor]:
    cache = copy.deepcopy(document)
    return cache, prefill(model, cache, prompt)


def _force(model: Model, cache: ForcedCache, forced: list[int]) -> torch.Tensor:
    """Feeds tokens, and returns the log-probabilities after each but the last."""
    parts = model.tensor(forced[:-1]).split(FORCED_AT_ONCE, 1)
    return torch.cat([logits(model.weights, cache, part)[0].float().log_softmax(-1).cpu() for part in parts])


def evaluate(
    model: Model,
    readings: Readings,
    documents: Sequence[Document],
    settings: Sequence[Setting],
    generated: int,
    seed: int,
    progress: Progress,
    turns: int = 0,
) -> Iterator[list[Result]]:
    """Yields the results so far, dense first, after each setting of each document. Documents have one length."""
    length = len(documents[0].ids)
    results = [Result(length, "dense", None, "exact")]
    results += [
        Result(length, setting.selector, setting.budget, setting.kv_type, setting.extend_tokens) for setting in settings
    ]
    for index, document in enumerate(documents):
        trial = Trial(model, readings, document, generated, seed + index, progress, turns)
        trial.score_dense(results[0])
        for setting, result in zip(settings, results[1:], strict=True):
            trial.score(setting, result)
            yield results
