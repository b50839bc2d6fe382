"""Showing how far a reading has come: a bar at a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from tqdm import tqdm

from sparse_kv.cli.output import note
from sparse_kv.documents.answering import Document, Progress

LINE_SECONDS = 10.0  # between plain lines
LONG_READ_TOKENS = 2048  # from which an estimate comes first
HINT_SECONDS, HINT_GAIN = 60.0, 1.4  # from which it names the sparse prefill


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


@contextlib.contextmanager
def progress_bar(label: str, total: int, done: int = 0, work: Callable[[int], float] = float) -> Iterator[Progress]:
    """Yields a function that takes how many more tokens are done. `work` gives the cost of the first tokens."""
    start = shown = time.monotonic()
    before, drawn = work(done), sys.stderr.isatty()
    form = f"{label} {{bar}} {{desc}} {{elapsed}}"
    bar = tqdm(desc=f"{done:,} of {total:,} tokens", total=work(total) - before, bar_format=form, disable=not drawn)

    def advance(tokens: int) -> None:
        nonlocal done, shown
        done, now = done + tokens, time.monotonic()
        state, bar.n = f"{done:,} of {total:,} tokens", work(done) - before
        if bar.n and done < total:
            state += f", about {duration((now - start) * (work(total) - work(done)) / bar.n)} left"
        bar.set_description_str(state)
        if not drawn and tokens and (now - shown >= LINE_SECONDS or done == total):
            note(f"{label.strip()}: {state}")
            shown = now

    with bar:
        yield advance


def reading(document: Document, tokens: int) -> contextlib.AbstractContextManager[Progress]:
    """Says what a long reading will take, and returns its bar. The document may have its first tokens already."""
    if (done := len(document.ids)) == tokens:
        return contextlib.nullcontext(lambda _: None)
    engine = document.engine
    cost = engine.info.waits.cost
    sketch = engine.model.options.prefill in ("sketch", "auto") and engine.info.waits.for_prompt(done, tokens)
    if tokens - done >= LONG_READ_TOKENS:
        seconds, quicker = (
            (cost.operations(tokens, x) - cost.operations(done, x)) / cost.speed for x in (sketch, True)
        )
        note(
            f"{tokens - done:,} tokens to read, in about {duration(seconds)}. "
            f"The cache will take {engine.info.cache.store.bytes_for(tokens) / 1e6:,.0f} MB."
        )
        if seconds >= max(HINT_SECONDS, HINT_GAIN * quicker):
            note(f"--prefill sketch would take about {duration(quicker)}, and can change answers a little.")
    return progress_bar("Reading", tokens, done, lambda count: cost.operations(count, sketch))
