"""The turns of a conversation in the terminal, for `ask` and `chat`."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from sparse_kv.cli import terminal
from sparse_kv.cli.output import note

T = TypeVar("T")


def converse(
    check: Callable[[str, list[Any]], object], answer: Callable[[str, list[Any]], T], *, has_document: bool
) -> Iterator[T]:
    """Yields an answer for each question of standard input. When the context is full, earlier turns are forgotten.

    Both functions get the question and the history. `check` raises ValueError if those do not fit in the context, and
    `answer` adds its turn to the history once that is whole.
    """
    history: list[Any] = []
    for question in terminal.questions("Ask about the document." if has_document else "Type a message."):
        try:
            check(question, [])
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            note(f"Not answered: {error}.")
            continue
        try:
            if history:
                check(question, history)
        except ValueError:
            kept = " The document is kept." if has_document else ""
            note(f"The context is full, so the earlier questions and answers are forgotten.{kept}")
            history.clear()
        try:
            yield answer(question, history)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            note("\nInterrupted. That question is forgotten.")
