"""sparse-kv index."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparse_kv.cache.io import atomic
from sparse_kv.cli import options
from sparse_kv.cli.output import note, progress_bar
from sparse_kv.core import checks
from sparse_kv.documents.answering import Document
from sparse_kv.documents.model import DEFAULT_MODEL, Model
from sparse_kv.documents.text import read_document


def index(
    file: Annotated[str, Argument(help="A text file, or - for standard input.")],
    output: Annotated[
        str | None, Option("--output", "-o", help="The file to write.", show_default="FILE, ending in .skv")
    ] = None,
    model_name: options.ModelName = DEFAULT_MODEL,
    kv_type: options.KvType = "Q8_0",
    prefill: options.Prefill = "dense",
    device: options.Device = "auto",
    threads: options.Threads = None,
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
) -> None:
    """Read a document once, and save its cache for later questions."""
    if output is None and file == "-":
        raise ValueError("standard input has no name; give the file to write with -o")
    text = read_document(file)
    output = checks.path("--output", str(Path(file).with_suffix(".skv")) if output is None else output)
    if file != "-" and os.path.exists(output) and os.path.samefile(file, output):
        raise ValueError(f"{output} is the document itself; give another file to write with -o")
    atomic.check_target(output)
    model = Model(model_name, device, threads, kv_type=kv_type, prefill=prefill, dtype=dtype, quantize=quantize)
    ids = model.chat.document(text)
    model.check_fits("the document has", len(ids))
    model.check_fits("the document and the shortest question take", len(ids) + len(model.chat.question("?")) + 1)
    document = Document(model, model.engine(len(ids) + 1))
    with progress_bar("Reading", len(ids)) as progress:
        document.read(ids, progress)
    document.save(output)
    note(f"Saved {len(ids):,} tokens in {output}, {os.path.getsize(output) / 1e6:,.1f} MB")
