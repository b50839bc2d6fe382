"""Our answers and speed beside stock transformers', on a generated document."""

import random
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from sparse_kv.documents.answering import Answer, Document, Progress, tokens_per_second
from sparse_kv.documents.model import DocumentModel
from sparse_kv.documents.text import filler
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.evaluation.reference import load_stock
from sparse_kv.evaluation.tasks import NEEDLES, plant
from sparse_kv.models.forward import cache_keyword, last_logits

ANSWER_TOKENS = 24
GREEDY = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS)


@dataclass
class Quiz:
    """A document with planted facts, and a question about each."""

    ids: list[int]
    questions: dict[str, str]  # each with the value that was planted

    def recalled(self, answers: list[Answer]) -> int:
        return sum(self.questions[each.question] in each.text.replace(",", "") for each in answers)


@dataclass
class Outcome:
    """A quiz's answers, with their speed and how many were right."""

    reading_seconds: float
    answers: list[Answer]
    recalled: int
    attended_share: float = 1.0

    @property
    def tokens_per_second(self) -> float:
        return tokens_per_second(self.answers)


def make_quiz(model: DocumentModel, length: int, facts: int, seed: int = 0) -> Quiz:
    """Plants facts at evenly spread depths."""
    rng = random.Random(seed)
    values = {subject: str(rng.randrange(10**5, 10**6)) for subject in rng.sample(NEEDLES, facts)}
    depths = {f"{subject} is {value}.": (i + 0.5) / facts for i, (subject, value) in enumerate(values.items())}
    ids, _ = plant(model.chat, model.chat.encode(filler()), depths, length)
    return Quiz(ids, {f"What is {subject.lower()}?": value for subject, value in values.items()})


def take_quiz(document: Document, quiz: Quiz, progress: Progress) -> Outcome:
    """Answers with the engine, at the commands' defaults."""
    document.read(quiz.ids, progress)
    answers = [document.answer(question, GREEDY, lambda _: None) for question in quiz.questions]
    return Outcome(document.seconds, answers, quiz.recalled(answers), document.usage.attended_share)


def take_quiz_stock(document: Document, quiz: Quiz, progress: Progress) -> Outcome:
    """Answers with the unmodified model, in the same dtype. It closes the engine, to make room."""
    model, answers = document.model, []
    document.engine.close()
    weights = load_stock(model)
    start, cache = time.perf_counter(), DynamicCache(config=model.config)
    int(last_logits(weights, cache, model.tensor(quiz.ids)).argmax())  # which waits for a GPU
    reading = time.perf_counter() - start
    progress(len(quiz.ids))
    ends = document.engine.eos_token_ids
    for question in quiz.questions:
        ids, clock = model.tensor(quiz.ids + model.chat.question(question)), _Clock()
        plain = {
            "do_sample": False,
            "repetition_penalty": 1.0,
            "eos_token_id": ends,
            "pad_token_id": next(iter(ends), 0),
        }
        options = {
            "max_new_tokens": ANSWER_TOKENS,
            "streamer": clock,
            cache_keyword(): cache,
            "use_cache": True,
            **plain,
        }
        with torch.inference_mode():
            tokens = weights.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
        cache.crop(len(quiz.ids) - cache.get_seq_length())
        text, seconds = model.chat.tokenizer.decode(tokens, skip_special_tokens=True), clock.times[-1] - clock.times[1]
        answers.append(Answer(question, text.strip(), tokens, tokens[-1] in ends, len(tokens) - 1, seconds))
    return Outcome(reading, answers, quiz.recalled(answers))


class _Clock:
    """A streamer for `generate` that notes when the prompt and each token come."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Does nothing, since every token has been timed."""
