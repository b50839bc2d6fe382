"""What the commands share in printing. Results go to standard output, and everything else to standard error."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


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
