"""Answering questions on a document, and printing the answers."""

import functools
import json
from collections.abc import Iterator

from sparse_kv.cli.conversation import converse
from sparse_kv.cli.output import note, show
from sparse_kv.cli.progress import reading
from sparse_kv.documents.answering import Answer, Document, tokens_per_second
from sparse_kv.documents.index import Index
from sparse_kv.documents.model import DocumentModel
from sparse_kv.documents.sources import Sources
from sparse_kv.engine.sampling import SamplingParams


def _hide(text: str) -> None:
    """Shows nothing, for --json."""


class Answers:
    """One run of `ask`."""

    def __init__(self, model: DocumentModel, params: SamplingParams, as_json: bool) -> None:
        self._model, self._params, self._as_json = model, params, as_json
        self._limit, self._write = params.max_tokens or 0, _hide if as_json else show

    def run(self, source: Index | Sources, questions: list[str]) -> None:
        """Answers each question on its own or, with none, holds a conversation."""
        document = self._open(source, questions)
        self._report(document, list(self._each(document, questions) if questions else self._converse(document)))

    def _open(self, source: Index | Sources, questions: list[str]) -> Document:
        """Checks that the questions fit, starts the engine, and reads or loads the document."""
        model, index = self._model, source if isinstance(source, Index) else None
        ids = [] if isinstance(source, Index) else model.encode_document(source)
        tokens = index.tokens if index else len(ids)
        # LongRoPE's short table serves what fits within it, and a file that was made with it.
        switch, needed = model.spec.rope_switch, self._needed(tokens, questions or ["?"])
        if switch is not None and (not index.long_rope if index else needed <= switch):
            model.context = switch
            if index and needed > switch:
                raise ValueError(
                    f"the document, a question and --max-new-tokens take {needed:,} tokens, and {index.path} was made "
                    f"with LongRoPE's short table, which ends at {switch:,}; lower --max-new-tokens, or ask about the "
                    "text file"
                )
        self._check_fits(needed)
        document = Document(model, model.engine(needed if questions else switch if model.context == switch else None))
        model.context = document.engine.plan.max_model_len
        if index is None:
            with reading(document, tokens) as progress:
                document.read(ids, progress)
            return document
        document.load(index.path)
        if warning := index.staleness():
            note(warning)
        return document

    def _needed(self, tokens: int, questions: list[str]) -> int:
        return tokens + max(len(self._model.chat.question(question)) for question in questions) + self._limit

    def _check_fits(self, needed: int) -> None:
        self._model.check_fits("the document, a question and --max-new-tokens take", needed)

    def _answer(self, document: Document, question: str, history: list[int] | None = None) -> Answer:
        answer = document.answer(question, self._params, self._write, history)
        self._write("\n")
        if not answer.finished:
            note(f"The answer stopped at --max-new-tokens ({self._limit}).")
        return answer

    def _each(self, document: Document, questions: list[str]) -> Iterator[Answer]:
        for i, question in enumerate(questions):
            if len(questions) > 1:
                self._write(f"{chr(10) * bool(i)}> {question}\n")
            yield self._answer(document, question)

    def _converse(self, document: Document) -> Iterator[Answer]:
        def check(question: str, history: list[int]) -> None:
            prompt = self._model.chat
            asked = prompt.follow_up(question) if history else prompt.question(question)
            self._check_fits(len(document.ids) + len(history) + len(asked) + self._limit)

        return converse(check, functools.partial(self._answer, document), has_document=True)

    def _report(self, document: Document, answers: list[Answer]) -> None:
        usage, size, speed = document.usage, document.engine.cache_bytes(), tokens_per_second(answers)
        if self._as_json:
            report = {
                "model": document.model.name,
                "document_tokens": len(document.ids),
                "read_tokens": document.read_tokens,
                "answers": [
                    {"question": a.question, "answer": a.text, "tokens": len(a.token_ids), "finished": a.finished}
                    for a in answers
                ],
                "reading_seconds": document.seconds,
                "tokens_per_second": speed,
                "cache_bytes": size,
                "attended_share": usage.attended_share,
                "prefill_density": usage.prefill_density,
            }
            print(json.dumps(report))
        note(f"{speed:.1f} tokens/s, cache {size / 1e6:,.1f} MB, {usage.attended_share:.1%} of tokens attended")
