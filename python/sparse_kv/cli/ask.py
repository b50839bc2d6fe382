"""sparse-kv ask."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from sparse_kv.cache.io.tensor_file import is_saved_cache
from sparse_kv.cli import options
from sparse_kv.cli.output import note, progress_bar
from sparse_kv.core.options import EXTEND_TOKENS, SPECULATIVE_TOKENS
from sparse_kv.documents.answering import Answer, Document, Index, tokens_per_second
from sparse_kv.documents.model import DEFAULT_MODEL, Model
from sparse_kv.documents.text import read_document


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
    dtype: options.Dtype = "auto",
    extend_tokens: options.ExtendTokens = EXTEND_TOKENS,
    speculative_tokens: options.SpeculativeTokens = SPECULATIVE_TOKENS,
    quantize: Annotated[str | None, Option(help=options.QUANTIZE_HELP, show_default="a saved file's, or none")] = None,
) -> None:
    """Read a document once, or load it, then answer questions about it."""
    questions = questions or []
    if not all(question.strip() for question in questions):
        raise ValueError("a question is empty")
    if file == "-" and not questions:
        raise ValueError("a conversation needs standard input for its questions; give the document as a file")
    index = Index.of(file) if file != "-" and is_saved_cache(file) else None
    if index is None:
        text = read_document(file)
    elif model_name is None and os.path.isabs(index.model) and not os.path.isdir(index.model):
        raise OSError(
            f"{file} was made with the model in {index.model}, which is gone; give its new place with --model"
        )
    name, own_type = (index.model, index.kv_type) if index else (DEFAULT_MODEL, "Q8_0")
    flags: dict[str, Any] = {
        "budget": budget,
        "kv_type": own_type if kv_type is None else kv_type,
        "prefill": prefill,
        "dtype": dtype,
    }
    flags["quantize"] = quantize or (index and index.quantization)
    model = Model(
        name if model_name is None else model_name,
        device,
        threads,
        extend_tokens=extend_tokens,
        speculative_tokens=speculative_tokens,
        **flags,
    )
    tokens = index.tokens if index else len(ids := model.chat.document(text))
    model.check_fits("the document has", tokens)
    # LongRoPE's short table serves what fits within it, and a file that was made with it.
    switch, needed = model.spec.rope_switch, _needed(model, tokens, questions or ["?"], max_new_tokens)
    if switch is not None and (not index.long_rope if index else needed <= switch):
        model.context = switch
        if needed > switch:
            raise ValueError(
                f"the document, a question and --max-new-tokens take {needed:,} tokens, and {file} was made with "
                f"LongRoPE's short table, which ends at {switch:,}; lower --max-new-tokens, or ask about the text file"
            )
    _check_fits(model, tokens, questions or ["?"], max_new_tokens)
    document = Document(model, model.engine(needed if questions else switch if model.context == switch else None))
    model.context = document.engine.config.context_length
    if index:
        document.load(file)
    else:
        with progress_bar("Reading", tokens) as progress:
            document.read(ids, progress)
    if questions:
        answers = list(_answer_each(document, questions, max_new_tokens, as_json))
    else:
        answers = list(_converse(document, max_new_tokens, as_json))
    _report(document, answers, as_json)


def _needed(model: Model, tokens: int, questions: list[str], limit: int) -> int:
    return tokens + max(len(model.chat.question(question)) for question in questions) + limit


def _check_fits(model: Model, tokens: int, questions: list[str], limit: int) -> None:
    model.check_fits("the document, a question and --max-new-tokens take", _needed(model, tokens, questions, limit))


def _show(text: str) -> None:
    print(text, end="", flush=True)


def _hide(text: str) -> None:
    """Shows nothing, for --json."""


def _end(reply: Answer, limit: int, quiet: bool) -> Answer:
    if not quiet:
        _show("\n")
    if not reply.finished:
        note(f"The answer stopped at --max-new-tokens ({limit}).")
    return reply


def _answer_each(document: Document, questions: list[str], limit: int, quiet: bool) -> Iterator[Answer]:
    write = _hide if quiet else _show
    for i, question in enumerate(questions):
        if len(questions) > 1:
            write(f"{chr(10) * bool(i)}> {question}\n")
        yield _end(document.answer(question, limit, write), limit, quiet)


def _converse(document: Document, limit: int, quiet: bool) -> Iterator[Answer]:
    model, history = document.model, list[int]()
    for question in _typed_questions():
        try:
            _check_fits(model, len(document.ids), [question], limit)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            note(f"Not answered: {error}.")
            continue
        if history and len(document.ids) + len(history) + len(model.chat.follow_up(question)) + limit > model.context:
            note("The context is full, so the earlier questions and answers are forgotten. The document is kept.")
            history.clear()
        try:
            yield _end(document.answer(question, limit, _hide if quiet else _show, history), limit, quiet)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            note("\nInterrupted. That question is forgotten.")


def _typed_questions() -> Iterator[str]:
    """Yields a question for each line, until the input ends."""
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
    usage, size, speed = document.usage, document.engine.cache_bytes(), tokens_per_second(answers)
    if as_json:
        report = {
            "model": document.model.name,
            "document_tokens": len(document.ids),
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
