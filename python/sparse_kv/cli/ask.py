"""sparse-kv ask."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from sparse_kv.cli import options
from sparse_kv.cli.output import note, progress_bar
from sparse_kv.core.tensor_file import is_saved_cache
from sparse_kv.hf.cache import SparseCache
from sparse_kv.tools.ask import Answer, Conversation, answer, tokens_per_second
from sparse_kv.tools.document import Document, indexed, reading_policy
from sparse_kv.tools.model import DEFAULT_MODEL, Model
from sparse_kv.tools.text import read_document


def ask(
    file: Annotated[str, Argument(help="A text file, a file from `index`, or - for standard input.")],
    questions: Annotated[
        list[str] | None,
        Argument(help="Each is answered on its own. With none, a conversation starts.", metavar="[QUESTION]..."),
    ] = None,
    model_name: Annotated[
        str | None,
        Option("--model", help="A Hugging Face name or a folder.", show_default=f"a saved file's, or {DEFAULT_MODEL}"),
    ] = None,
    budget: Annotated[str, Option(help="Tokens attended per step: a number, auto or dense.")] = "auto",
    kv_type: Annotated[str | None, Option(help=options.KV_TYPE_HELP, show_default="a saved file's, or Q8_0")] = None,
    prefill: options.Prefill = "dense",
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of streaming.")] = False,
) -> None:
    """Read a document once, or load it, then answer questions about it."""
    questions = questions or []
    if not all(question.strip() for question in questions):
        raise ValueError("a question is empty")
    if file == "-" and not questions:
        raise ValueError("a conversation needs standard input for its questions; give the document as a file")
    settings = {"budget": _budget(budget), "threads_num": threads, "policy": reading_policy(prefill)}
    if kv_type is not None:
        settings["kv_type"] = kv_type
    saved = file != "-" and is_saved_cache(file)
    if saved:
        name, tokens = indexed(file)
        if model_name is None and os.path.isabs(name) and not os.path.isdir(name):
            raise OSError(f"{file} was made with the model in {name}, which is gone; give its new place with --model")
    else:
        name, text = DEFAULT_MODEL, read_document(file)
    model = Model(name if model_name is None else model_name, device, threads)
    cache = SparseCache(model.config, **settings)  # bad options fail before the weights load
    if not saved:
        tokens = len(ids := model.chat.document(text))
    model.check_fits("the document has", tokens)
    _check_fits(model, tokens, questions or ["?"], max_new_tokens)

    if saved:
        document = Document.load(model, file, **settings)
    else:
        with progress_bar("Reading", tokens) as progress:
            document = Document.read(model, cache, ids, progress)
    if questions:
        answers = list(_answer_each(document, questions, max_new_tokens, as_json))
    else:
        answers = list(_converse(document, max_new_tokens, as_json))
    _report(document, answers, as_json)


def _budget(text: str) -> Any:
    if text not in ("auto", "dense") and not text.isdecimal():
        raise ValueError(f"budget is {text!r}, and needs a number of tokens, auto or dense")
    return int(text) if text.isdecimal() else None if text == "dense" else text


def _check_fits(model: Model, tokens: int, questions: list[str], limit: int) -> None:
    longest = max(len(model.chat.question(question)) for question in questions)
    model.check_fits("the document, a question and --max-new-tokens take", tokens + longest + limit)


def _show(text: str) -> None:
    print(text, end="", flush=True)


def _hide(text: str) -> None:
    """With --json, nothing is streamed."""


def _end(reply: Answer, limit: int, quiet: bool) -> Answer:
    if not quiet:
        _show("\n")
    if not reply.finished:
        note(f"The answer stopped at --max-new-tokens ({limit}).")
    return reply


def _answer_each(document: Document, questions: list[str], limit: int, quiet: bool) -> Iterator[Answer]:
    model, cache, write = document.model, document.cache, _hide if quiet else _show
    step = cache.capture(model.weights)
    for i, question in enumerate(questions):
        if len(questions) > 1:
            write(f"{chr(10) * bool(i)}> {question}\n")
        yield _end(answer(model, cache, step, question, limit, write), limit, quiet)


def _converse(document: Document, limit: int, quiet: bool) -> Iterator[Answer]:
    model, cache = document.model, document.cache
    conversation = Conversation(model, cache, cache.capture(model.weights), limit)
    for question in _typed_questions():
        try:
            _check_fits(model, document.tokens, [question], limit)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            note(f"Not answered: {error}.")
            continue
        if not conversation.has_room(question):
            note("The context is full, so the earlier questions and answers are forgotten. The document is kept.")
            conversation.forget()
        try:
            yield _end(conversation.ask(question, _hide if quiet else _show), limit, quiet)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            note("\nInterrupted. That question is forgotten.")


def _typed_questions() -> Iterator[str]:
    """One a line, until the input ends."""
    typing = sys.stdin.isatty()
    if typing:
        note("Ask about the document. Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    # input() writes its prompt to standard output, which may be a file of results.
    prompt = "> " if typing and sys.stdout.isatty() else ""
    while True:
        try:
            line = input(prompt)
        except EOFError:
            return note("") if typing else None
        if line := line.lstrip("\ufeff").strip():
            yield line


def _report(document: Document, answers: list[Answer], as_json: bool) -> None:
    stats, speed = document.cache.stats(), tokens_per_second(answers)
    if as_json:
        report = {
            "model": document.model.name,
            "document_tokens": document.tokens,
            "answers": [
                {"question": a.question, "answer": a.text, "tokens": a.tokens, "finished": a.finished} for a in answers
            ],
            "reading_seconds": document.seconds,
            "tokens_per_second": speed,
            "cache_bytes": stats["bytes"],
            "attended_share": stats["attended_share"],
            "prefill_density": stats["prefill_density"],
        }
        print(json.dumps(report))
    note(
        f"{speed:.1f} tokens/s, cache {stats['bytes'] / 1e6:,.1f} MB, {stats['attended_share']:.1%} of tokens attended"
    )
