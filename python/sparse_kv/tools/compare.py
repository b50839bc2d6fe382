"""Our answers and speed beside stock transformers', on a generated document."""

import random
import time
from dataclasses import dataclass

from transformers import DynamicCache

from sparse_kv.hf.attention import NAME
from sparse_kv.hf.cache import SparseCache
from sparse_kv.hf.forward import last_logits
from sparse_kv.tools.ask import Answer, answer, tokens_per_second
from sparse_kv.tools.evaluation.tasks import NEEDLES, plant
from sparse_kv.tools.model import Model, Progress
from sparse_kv.tools.text import filler

ANSWER_TOKENS = 24


@dataclass
class Quiz:
    ids: list[int]
    questions: dict[str, str]  # each with the value that was planted


@dataclass
class Outcome:
    reading_seconds: float
    answers: list[Answer]
    recalled: int
    attended_share: float = 1.0

    @property
    def tokens_per_second(self) -> float:
        return tokens_per_second(self.answers)


def make_quiz(model: Model, length: int, facts: int, seed: int = 0) -> Quiz:
    """Facts at evenly spread depths."""
    rng = random.Random(seed)
    values = {subject: str(rng.randrange(10**5, 10**6)) for subject in rng.sample(NEEDLES, facts)}
    depths = {f"{subject} is {value}.": (i + 0.5) / facts for i, (subject, value) in enumerate(values.items())}
    ids, _ = plant(model.chat, model.chat.encode(filler()), depths, length)
    return Quiz(ids, {f"What is {subject.lower()}?": value for subject, value in values.items()})


def take_quiz(model: Model, quiz: Quiz, ours: bool, progress: Progress) -> Outcome:
    """With our defaults, or with transformers' own cache and attention reading the document in one pass."""
    weights = model.weights
    weights.set_attn_implementation(NAME if ours else "sdpa")
    start = time.perf_counter()
    if ours:
        cache = SparseCache(model.config, threads_num=model.threads)
        int(model.read(cache, quiz.ids, progress).argmax())  # which waits for a GPU
    else:
        cache = DynamicCache(config=model.config)
        int(last_logits(weights, cache, model.tensor(quiz.ids)).argmax())
        progress(len(quiz.ids))
    reading = time.perf_counter() - start
    step = cache.capture(weights) if ours else lambda token: last_logits(weights, cache, token.to(model.device))
    answers = [answer(model, cache, step, question, ANSWER_TOKENS, lambda _: None) for question in quiz.questions]
    recalled = sum(quiz.questions[each.question] in each.text.replace(",", "") for each in answers)
    return Outcome(reading, answers, recalled, cache.stats()["attended_share"] if ours else 1.0)
