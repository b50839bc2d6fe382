"""sparse-kv index."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparse_kv.cache.io import atomic
from sparse_kv.cache.io.signature import is_saved_cache
from sparse_kv.cli import options
from sparse_kv.cli.output import note, quiet_libraries
from sparse_kv.core.defaults import UNFINISHED

if TYPE_CHECKING:
    from sparse_kv.documents.index import Index

FLAGS = (*options.LOADING, "quantize", *options.STORAGE, "prefill")


@options.engine_flags(*FLAGS, saved=True, also_saved=("dtype", "prefill"))
def index(
    paths: Annotated[
        list[str],
        Argument(help="Files and folders, - for standard input, or an index to bring up to date.", metavar="PATH..."),
    ],
    output: Annotated[
        str | None, Option("--output", "-o", help="The file to write.", show_default="PATH, ending in .skv")
    ] = None,
    model_name: options.SavedModelName = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    system: options.System = None,
    **flags: Any,
) -> None:
    """Read documents once, and save their KV cache for later questions.

    Run again, it reads only what has changed. An index keeps its model and settings, unless a flag changes them.
    """
    from sparse_kv.cli.inputs import gather_sources

    if len(paths) == 1 and (target := _index_named(paths[0])):
        if output is not None and os.path.realpath(output) != os.path.realpath(target):
            raise ValueError(f"{target} is an index, which is updated in place; leave -o out, or update a copy")
        earlier, aside = _earlier(target), None
        paths = _recorded_paths(target, earlier)
    else:
        for path in paths:
            if path != "-":
                os.stat(path)
        target = _default_output(paths) if output is None else output
        aside = _protect(target, paths[0]) if output is None and os.path.exists(target) else None
        earlier = None if aside else _earlier(target)
    sources = gather_sources(paths, include, exclude, earlier.manifest if earlier else None)
    on_disk = (file.entry.path for file in sources.files if file.entry.stamp)
    if os.path.exists(target) and any(os.path.samefile(path, target) for path in on_disk):
        raise ValueError(f"{target} is the document itself; give another file to write with -o")

    from sparse_kv.cli.progress import reading
    from sparse_kv.core import checks
    from sparse_kv.documents.index import with_indexing_flags
    from sparse_kv.documents.indexer import Indexer
    from sparse_kv.documents.model import DocumentModel

    quiet_libraries()
    atomic.check_target(target := checks.path("--output", target))
    name, flags = with_indexing_flags(earlier, model_name, flags if system is None else flags | {"system": system})
    indexer = Indexer(DocumentModel(name, **flags), sources, target)
    document = indexer.open()
    with reading(document, len(indexer.ids)) as progress:
        indexer.read(document, progress)
    if aside:
        os.rename(target, aside)
        note(f"The earlier {target} does not name its document, and is kept as {aside}.")
    indexer.save(document)
    size = os.path.getsize(target) / 1e6
    note(f"Saved {len(indexer.ids):,} tokens in {target}, {size:,.1f} MB; {document.read_tokens:,} of them were read.")


def _index_named(path: str) -> str | None:
    """Returns the path of the index that an argument names, also if it is not finished, or None for a document."""
    if is_saved_cache(path):
        return path.removesuffix(UNFINISHED)
    return path if not os.path.exists(path) and is_saved_cache(path + UNFINISHED) else None


def _earlier(target: str) -> "Index | None":
    """Returns the index that is to be replaced, or else what an interrupted reading has left."""
    if not any(map(is_saved_cache, (target, target + UNFINISHED))):
        return None
    from sparse_kv.documents.index import index_at

    return index_at(target) or index_at(target + UNFINISHED)


def _recorded_paths(target: str, earlier: "Index | None") -> list[str]:
    """Returns the paths that an index was made from, but for those that are gone."""
    from sparse_kv.documents.index import Index

    manifest = (earlier or Index.of(target)).manifest  # which says why a file is no index
    remedy = f"name the documents: sparse-kv index PATH... -o {shlex.quote(target)}"
    if manifest is None:
        raise ValueError(f"{target} does not record what it was made from; {remedy}")
    if manifest.piped:
        raise ValueError(f"{target} was made from {manifest.piped[0]}, which cannot be read again; {remedy}")
    present = manifest.selection.on_disk()
    gone = ", ".join(path for path in manifest.selection.paths if path not in present)
    if not present:
        raise OSError(f"all that {target} was made from is gone ({gone}); {remedy}")
    if gone:
        note(f"Gone, and no longer a part of {target}: {gone}.")
    return present


def _default_output(paths: list[str]) -> str:
    first, *others = paths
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
