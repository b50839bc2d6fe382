"""Scoring responses against the planted facts, and against the reference's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sparse_kv.evaluation.trials import Exchange, Response, Trial

KINDS = ("answers", "text", "generation")


@dataclass
class Case:
    """One thing that a question asks for."""

    task: str
    depth: float | None
    right: bool  # under teacher forcing, each of its tokens is the likeliest
    written: bool | None  # the free answer has it, if its question has one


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
    questions: list[list[Case]] = field(default_factory=list)
    verbatim: list[bool] = field(default_factory=list)  # per free answer: it is the reference's, token for token
    drift: dict[str, Drift] = field(default_factory=lambda: {kind: Drift() for kind in KINDS})
    mass: list[float] = field(default_factory=list)  # per document: the attention kept on its text
    density: list[float] = field(default_factory=list)  # per document, of a sparse prefill

    @property
    def cases(self) -> list[Case]:
        return [case for question in self.questions for case in question]

    def record(self, tokenizer: Any, trial: Trial, responses: Sequence[Response]) -> None:
        """Adds the responses to a trial's exchanges."""
        for exchange, dense, ours in zip(trial.exchanges, trial.reference, responses, strict=True):
            drift = self.drift[exchange.kind]
            for span in exchange.spans or [slice(None)]:
                expected, got = dense.predictions.at(span), ours.predictions.at(span)
                drift.tokens += len(got.ids)
                drift.kl += expected.kl_to(got).sum().item()
                drift.agreed += int(expected.picks(got.ids[:, 0]).sum())
            if exchange.question is not None:
                depth = trial.document.depths.get(exchange.question.fact)
                self.questions.append(_cases(exchange, ours, tokenizer.decode(ours.answer), depth))
            if exchange.answer_tokens:
                self.verbatim.append(ours.answer == dense.answer)


def _cases(exchange: Exchange, response: Response, answer: str, depth: float | None) -> list[Case]:
    assert exchange.question is not None
    question, picked = exchange.question, response.predictions.picks(torch.tensor(exchange.forced[1:]))
    return [
        Case(question.task, depth, bool(picked[span].all()), None if question.needs_leads else states(answer, value))
        for span, (_, value) in zip(exchange.spans, question.answer, strict=True)
    ]


def states(answer: str, value: str) -> bool:
    """Whether an answer has a value as a word of its own, in any case, and a number with or without separators."""
    plain = re.sub(r"(?<=\d),(?=\d{3}\b)", "", answer)
    return re.search(rf"(?<![^\W_]){re.escape(value.strip())}(?![^\W_])", plain, re.IGNORECASE) is not None
