"""The entry point, and the one place where errors become messages.

Each command imports torch and the runtime only once its arguments have passed, since that takes seconds.
"""

import io
import logging
import sys
import warnings
from typing import Annotated

import typer

from sparse_kv import __version__
from sparse_kv.cli.ask import ask
from sparse_kv.cli.bench import bench
from sparse_kv.cli.chat import chat
from sparse_kv.cli.demo import demo
from sparse_kv.cli.evaluate import evaluate
from sparse_kv.cli.index import index
from sparse_kv.cli.info import info
from sparse_kv.cli.output import note
from sparse_kv.cli.serve import serve

app = typer.Typer(
    help="Long-context decoding from a quantized KV cache in host RAM.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    rich_markup_mode=None,  # rich's table gives a switch a type, as if it took a value
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(chat)
app.command()(ask)
app.command()(index)
app.command()(serve)
app.command()(demo)
app.command("eval")(evaluate)
app.command()(bench)
app.command()(info)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"sparse-kv {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Takes the options that come before a command."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer may not fit the locale
    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action=None if sys.warnoptions else "ignore"):
            app(prog_name="sparse-kv")
    except (ValueError, OSError, MemoryError, RuntimeError) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and named else str(error)
        note(f"sparse-kv: {' '.join(message.split())}")
        sys.exit(1)
