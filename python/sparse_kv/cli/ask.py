"""sparse-kv ask."""

import json
import time
from typing import Annotated, Any

from typer import Argument, Option

from sparse_kv.cli import options
from sparse_kv.cli.output import note, progress_bar
from sparse_kv.hf.cache import SparseCache
from sparse_kv.tools.ask import Answer, answer, tokens_per_second
from sparse_kv.tools.model import DEFAULT_MODEL, Model
from sparse_kv.tools.text import read_document


def _budget(text: str) -> Any:
    if text not in ("auto", "dense") and not text.isdecimal():
        raise ValueError(f"budget is {text!r}, and needs a number of tokens, auto or dense")
    return int(text) if text.isdecimal() else None if text == "dense" else text


def _show(text: str) -> None:
    print(text, end="", flush=True)


def ask(
    file: Annotated[str, Argument(help="A text file, or - for standard input.")],
    questions: Annotated[list[str], Argument(help="Each is answered on its own.", metavar="QUESTION...")],
    model_name: options.ModelName = DEFAULT_MODEL,
    budget: Annotated[str, Option(help="Tokens attended per step: a number, auto or dense.")] = "auto",
    kv_type: options.KvType = "Q8_0",
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of streaming.")] = False,
) -> None:
    """Read a document once, then answer questions about it."""
    if not all(question.strip() for question in questions):
        raise ValueError("a question is empty")
    text, tokens = read_document(file), _budget(budget)
    model = Model(model_name, device, threads)
    cache = SparseCache(model.config, tokens, kv_type, threads_num=threads)
    ids, longest = model.chat.document(text), max(len(model.chat.question(question)) for question in questions)
    model.check_fits("the document has", len(ids))
    model.check_fits("the document, a question and --max-new-tokens take", len(ids) + longest + max_new_tokens)

    step = cache.capture(model.weights)
    start = time.perf_counter()
    with progress_bar("Reading", len(ids)) as progress:
        model.read(cache, ids, progress)
    reading = time.perf_counter() - start
    answers: list[Answer] = []
    for question in questions:
        if len(questions) > 1 and not as_json:
            _show(f"{chr(10) * bool(answers)}> {question}\n")
        answers.append(answer(model, cache, step, question, max_new_tokens, (lambda _: None) if as_json else _show))
        if not as_json:
            _show("\n")
        if not answers[-1].finished:
            note(f"The answer stopped at --max-new-tokens ({max_new_tokens}).")

    stats, speed = cache.stats(), tokens_per_second(answers)
    if as_json:
        report = {
            "model": model_name,
            "document_tokens": len(ids),
            "answers": [
                {"question": a.question, "answer": a.text, "tokens": a.tokens, "finished": a.finished} for a in answers
            ],
            "reading_seconds": reading,
            "tokens_per_second": speed,
            "cache_bytes": stats["bytes"],
            "attended_share": stats["attended_share"],
        }
        print(json.dumps(report))
    note(
        f"{speed:.1f} tokens/s, cache {stats['bytes'] / 1e6:,.1f} MB, {stats['attended_share']:.1%} of tokens attended"
    )
