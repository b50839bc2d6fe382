"""Budgets, the scoring of a free answer, and the intervals."""

import math
import random

import pytest

from sparse_kv.evaluation import report
from sparse_kv.evaluation.results import states
from sparse_kv.evaluation.settings import parse_budget


def test_budgets_and_intervals():
    assert [parse_budget(text, 6400) for text in ("auto", "1/64", "0.5", "300")] == [512, 100, 3200, 300]
    assert parse_budget("1/64", 2000) == 32  # eval's defaults, where QUEST's two blocks need more than 31
    assert report.interval(5, 10) == pytest.approx((0.2366, 0.7634), abs=1e-4)


@pytest.mark.parametrize(
    ("answer", "value", "stated"),
    [
        ("It is **123456**.", " 123456", True),
        ("About 123,456 people", " 123456", True),
        ("1234567", " 123456", False),
        ("0123456", " 123456", False),
        ("Walrus, then otter", " walrus", True),
        ("walruses", " walrus", False),
        ("`AB12-cd`", " ab12-cd", True),
        ("", " 1", False),
    ],
)
def test_a_free_answer_states_a_value_as_a_word_of_its_own(answer, value, stated):
    assert states(answer, value) is stated


@pytest.mark.parametrize(("lost", "gained", "cases"), [(21, 13, 450), (0, 0, 47), (48, 18, 450), (0, 5, 5)])
def test_single_cases_get_agresti_and_mins_interval(lost, gained, cases):
    b, c, n = lost + 0.5, gained + 0.5, cases + 2
    spread = 1.96 * math.sqrt(b + c - (c - b) ** 2 / n) / n
    got = report.balance([-1] * lost + [1] * gained + [0] * (cases - lost - gained), [1] * cases)
    assert got == pytest.approx(((gained - lost) / cases, (c - b) / n - spread, (c - b) / n + spread))


def test_the_interval_holds_the_true_loss_when_an_answers_cases_fail_together():
    rng, covered = random.Random(0), 0
    for _ in range(400):
        _, low, high = report.balance(rng.choices([-3, 3, 0], [5, 3, 92], k=300), [3] * 300)
        covered += low <= -0.02 <= high
    assert 0.92 <= covered / 400 <= 0.98
