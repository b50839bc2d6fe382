"""What the commands share in printing. Results go to standard output, and everything else to standard error."""

import json
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any, TextIO

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # what a terminal obeys, but for tabs and line breaks


def show(text: str) -> None:
    """Prints a model's text as it comes, without a line break of its own."""
    _write(sys.stdout, text)


def show_aside(text: str) -> None:
    """Prints a model's reasoning as it comes, apart from its answer."""
    _write(sys.stderr, text)


def note(text: str) -> None:
    _write(sys.stderr, f"{text}\n")


def _write(stream: TextIO, text: str) -> None:
    """Writes text. At a terminal its control characters are spelled out, since a document can put them in an answer."""
    if stream.isatty():
        text = CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
    print(text, end="", file=stream, flush=True)


def quiet_libraries() -> None:
    """Hides libraries' advice and progress bars, unless TRANSFORMERS_VERBOSITY is set. It imports transformers."""
    import transformers

    transformers.logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        for name in ("transformers", "huggingface_hub", "accelerate", "torch"):
            logging.getLogger(name).setLevel(logging.ERROR)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def can_plot() -> bool:
    from sparse_kv.bench import plots

    if not plots.available():
        note("No plots: they need matplotlib, which the 'plot' extra installs.")
    return plots.available()
