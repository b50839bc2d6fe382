"""What the commands share in printing. Results go to standard output, and everything else to standard error."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from sparse_kv.bench import plots
from sparse_kv.documents.answering import Progress


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(label: str, tokens: int) -> Iterator[Progress]:
    columns = (label, progress.BarColumn(), progress.MofNCompleteColumn(), "tokens", progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=tokens)
        yield lambda done: bar.advance(task, done)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def can_plot() -> bool:
    if not plots.available():
        note("No plots: they need matplotlib, which the 'plot' extra installs.")
    return plots.available()
