"""sparse-kv index."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sparse_kv.cache.io import atomic
from sparse_kv.cli import options
from sparse_kv.cli.output import note, quiet_libraries
from sparse_kv.core.defaults import DEFAULT_MODEL


@options.engine_flags(*options.LOADING, "quantize", *options.STORAGE, "prefill")
def index(
    paths: Annotated[list[str], Argument(help="Files and folders, or - for standard input.", metavar="PATH...")],
    output: Annotated[
        str | None, Option("--output", "-o", help="The file to write.", show_default="PATH, ending in .skv")
    ] = None,
    model_name: options.ModelName = DEFAULT_MODEL,
    include: options.Include = None,
    exclude: options.Exclude = None,
    system: options.System = None,
    **flags: Any,
) -> None:
    """Read documents once, and save their cache for later questions. Run it again to take in what has changed."""
    from sparse_kv.cli.inputs import gather_sources

    target = _default_output(paths) if output is None else output
    sources = gather_sources(paths, include, exclude)
    on_disk = (file.entry.path for file in sources.files if file.entry.stamp)
    if os.path.exists(target) and any(os.path.samefile(path, target) for path in on_disk):
        raise ValueError(f"{target} is the document itself; give another file to write with -o")

    from sparse_kv.cli.progress import reading
    from sparse_kv.core import checks
    from sparse_kv.documents.indexer import Indexer
    from sparse_kv.documents.model import DocumentModel

    quiet_libraries()
    atomic.check_target(target := checks.path("--output", target))
    aside = _protect(target, paths[0]) if output is None and os.path.exists(target) else None
    indexer = Indexer(DocumentModel(model_name, system, **flags), sources, target)
    document = indexer.open()
    with reading(document, len(indexer.ids)) as progress:
        indexer.read(document, progress)
    if aside:
        os.rename(target, aside)
        note(f"The earlier {target} does not name its document, and is kept as {aside}.")
    indexer.save(document)
    size = os.path.getsize(target) / 1e6
    note(f"Saved {len(indexer.ids):,} tokens in {target}, {size:,.1f} MB; {document.read_tokens:,} of them were read.")


def _default_output(paths: list[str]) -> str:
    first, *others = paths
    for path in paths:
        if path != "-":
            os.stat(path)
    if others or first == "-":
        raise ValueError(
            f"{'several paths have' if others else 'standard input has'} no name; give the file to write with -o"
        )
    return f"{Path(os.path.abspath(first)).name}.skv" if os.path.isdir(first) else str(Path(first).with_suffix(".skv"))


def _protect(target: str, source: str) -> str | None:
    """Refuses to replace another document's index. If that cannot be told, returns a name to keep the file under."""
    from sparse_kv.documents.index import index_at

    earlier = index_at(target)
    if earlier is None or earlier.manifest is None:
        if not os.path.exists(aside := f"{target}.old"):
            return aside
        raise ValueError(f"{target} may be another document's index; give the file to write with -o")
    theirs = earlier.manifest.selection.paths
    if list(map(os.path.realpath, theirs)) != [os.path.realpath(source)]:
        whose = ", ".join(map(os.path.relpath, theirs)) or "standard input"
        raise ValueError(f"{target} is the index of {whose}; give another file to write with -o, or -o {target}")
    return None
