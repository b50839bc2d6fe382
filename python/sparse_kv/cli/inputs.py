"""Turning the commands' arguments into sources."""

import os
from collections.abc import Sequence

from sparse_kv.cli.output import note
from sparse_kv.documents.sources import Selection, Sources, counted, gather


def gather_sources(paths: Sequence[str], include: Sequence[str] | None, exclude: Sequence[str] | None) -> Sources:
    """Reads files and folders, and says what was left out."""
    if (include or exclude) and not any(map(os.path.isdir, paths)) and all(map(os.path.exists, paths)):
        raise ValueError("--include and --exclude choose within folders, and none is given; quote a pattern with a *")
    sources = gather(Selection(paths, include or (), exclude or ()))
    if sources.skipped:
        note(f"Files: {len(sources.files):,}. Skipped: {counted(sources.skipped)}.")
    return sources
