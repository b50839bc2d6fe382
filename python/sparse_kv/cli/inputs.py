"""Turning the commands' arguments into sources."""

import os
from collections.abc import Sequence

from sparse_kv.cli.output import note
from sparse_kv.documents.manifest import Manifest
from sparse_kv.documents.sources import Selection, Sources, counted, gather


def gather_sources(
    paths: Sequence[str], include: Sequence[str] | None, exclude: Sequence[str] | None, earlier: Manifest | None = None
) -> Sources:
    """Reads files and folders, and says what was left out.

    Paths that an `earlier` index has read keep their names, and their patterns unless others are given.
    """
    if (include or exclude) and not any(map(os.path.isdir, paths)) and all(map(os.path.exists, paths)):
        raise ValueError("--include and --exclude choose within folders, and none is given; quote a pattern with a *")
    base, given = None, set(map(os.path.abspath, paths))
    if earlier and given & set(earlier.selection.paths):
        include, exclude = include or earlier.selection.include, exclude or earlier.selection.exclude
        base = earlier.base if given <= set(earlier.selection.paths) else None
    patterns = ([pattern for pattern in each or () if pattern] for each in (include, exclude))  # "" is for none
    sources = gather(Selection(paths, *patterns), base)
    if sources.skipped:
        note(f"Files: {len(sources.files):,}. Skipped: {counted(sources.skipped)}.")
    return sources
