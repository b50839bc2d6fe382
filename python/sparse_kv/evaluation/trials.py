"""What a model is asked after a document, and what it responds. The reference and the engine get the same."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sparse_kv.documents.prompt import DocumentPrompt
from sparse_kv.evaluation import tasks
from sparse_kv.evaluation.tasks import Haystack, Question, Turn

# Distributions are compared on this many tokens, with all the others as one more. docs/quality.md has the error.
TOP = 256
# A free answer may be this much longer than the answer that is forced.
ANSWER_SLACK, ANSWER_EXTRA = 1.25, 24


class Predictions(NamedTuple):
    """The likeliest tokens at some positions, the best first. Both tensors are [positions, TOP], on the host."""

    ids: torch.Tensor
    logprobs: torch.Tensor

    @classmethod
    def of(cls, logits: torch.Tensor) -> "Predictions":
        logprobs, ids = logits.float().log_softmax(-1).topk(min(TOP, logits.shape[-1]))
        return cls(ids.cpu(), logprobs.cpu())

    def at(self, span: slice) -> "Predictions":
        return Predictions(self.ids[span], self.logprobs[span])

    def picks(self, tokens: torch.Tensor) -> torch.Tensor:
        """Whether each position's token is its likeliest. Logits in 16 bits often tie, and a tie counts."""
        return ((self.ids == tokens[:, None]) & (self.logprobs == self.logprobs[:, :1])).any(1)

    def kl_to(self, other: "Predictions") -> torch.Tensor:
        """Each position's KL divergence from these to others: over the tokens that both list, and the rest as one."""
        listed, places = (self.ids[:, :, None] == other.ids[:, None]).max(2)
        p, q = (x.double().exp() * listed for x in (self.logprobs, other.logprobs.gather(1, places)))
        p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1).clamp(min=1e-12) for x in (p, q))
        return (p * (p / q).log()).sum(1)


@dataclass
class Exchange:
    """A prompt that follows the document, and the tokens that are then forced."""

    kind: str  # "answers", "text" or "generation"
    prompt: list[int]
    forced: list[int]
    question: Question | None = None
    spans: list[slice] = field(default_factory=list)  # of each case, among the predictions

    @classmethod
    def asking(cls, chat: DocumentPrompt, question: Question, follows_turns: bool) -> "Exchange":
        text, forced, spans = "", [], []
        for lead, case in question.answer:
            first = len(chat.encode(text + lead))
            text += lead + case
            forced = chat.encode(text)
            spans.append(slice(first - 1, len(forced) - 1))
        prompt = (chat.follow_up if follows_turns else chat.question)(question.text)
        return cls("answers", prompt, forced, question, spans)

    @property
    def answer_tokens(self) -> int:
        """The most tokens of its free answer, or 0 if it has none."""
        free = self.question is not None and not self.question.needs_leads
        return int(ANSWER_SLACK * len(self.forced)) + ANSWER_EXTRA if free else 0


class Response(NamedTuple):
    """A model's free greedy answer, without an end token, and its predictions after each forced token but the last."""

    answer: list[int]
    predictions: Predictions


@dataclass
class Trial:
    """A document, the turns of conversation after it, and exchanges that each follow those alone."""

    document: Haystack
    turns: list[Turn]
    exchanges: list[Exchange]
    reference: list[Response] = field(default_factory=list)  # for each exchange

    @classmethod
    def of(cls, chat: DocumentPrompt, document: Haystack, turns: list[Turn]) -> "Trial":
        exchanges = [Exchange.asking(chat, question, bool(turns)) for question in document.questions]
        if document.continuation and not turns:
            exchanges.append(Exchange("text", [], document.continuation))
        return cls(document, turns, exchanges)

    @classmethod
    def make(
        cls, chat: DocumentPrompt, prose: list[int], length: int, text: int, cases: int | None, turns: int, seed: int
    ) -> "Trial":
        """Makes a trial with `text` tokens of the prose to force, and the default number of `cases` for None."""
        cases = tasks.default_cases(length) if cases is None else cases
        document = tasks.make_haystack(chat, prose, length, text, seed, cases)
        return cls.of(chat, document, tasks.make_turns(chat, document, turns, seed))

    @property
    def context(self) -> list[int]:
        return self.document.ids + [token for turn in self.turns for token in turn.prompt + turn.answer]

    @property
    def max_tokens(self) -> int:
        """The length of its longest sequence."""
        return len(self.context) + max(len(x.prompt) + max(len(x.forced) + 1, x.answer_tokens) for x in self.exchanges)
