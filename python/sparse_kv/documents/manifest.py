"""What an index records of its sources, and how they have changed since."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from sparse_kv.documents.sources import Entry, Selection, SourceFile, Sources, list_entries, read_entry
from sparse_kv.documents.text import MAX_TEXT_BYTES, NotText


class Manifest(NamedTuple):
    """An index's sources. docs/format.md has the fields."""

    base: str
    selection: Selection  # with absolute paths
    digests: dict[str, str]  # by name, in the order of the prompt
    stamps: dict[str, str]  # of the files on disk, with those that could not be read

    @staticmethod
    def record(sources: Sources, index_path: str) -> dict[str, Any]:
        """Returns the JSON that an index at this path keeps."""
        entries = [*(file.entry for file in sources.files), *sources.passed_over]
        return {
            "base": sources.base,
            "base_from_index": os.path.relpath(sources.base, _folder_of(index_path)),
            "paths": [os.path.relpath(path, sources.base) for path in sources.selection.on_disk()],
            "include": list(sources.selection.include),
            "exclude": list(sources.selection.exclude),
            "digests": [[file.entry.name, file.digest] for file in sources.files],
            "stamps": {entry.name: entry.stamp for entry in entries if entry.stamp},
        }

    @classmethod
    def parse(cls, record: dict[str, Any], index_path: str) -> "Manifest":
        """Reads a record. The sources are looked for where they would be had they moved with the index."""
        base = os.path.normpath(os.path.join(_folder_of(index_path), record["base_from_index"]))
        stamps = {str(name): str(stamp) for name, stamp in record["stamps"].items()}
        found = _count_in(base, stamps)
        if 2 * found < len(stamps) and found < max(1, _count_in(record["base"], stamps)):  # the index moved alone
            base = os.path.abspath(record["base"])
        paths = [os.path.normpath(os.path.join(base, path)) for path in record["paths"]]
        selection = Selection(paths, *([*map(str, record[name])] for name in ("include", "exclude")))
        return cls(base, selection, {str(name): str(digest) for name, digest in record["digests"]}, stamps)

    @property
    def piped(self) -> list[str]:
        """The names of the sources that came through a pipe, and cannot be read again."""
        return [name for name in self.digests if name not in self.stamps]

    def order(self, files: list[SourceFile]) -> list[SourceFile]:
        """Puts the unchanged files first, as they were. The others come last, where the next edit costs the least."""
        places = {name: place for place, name in enumerate(self.digests)}
        return sorted(
            files, key=lambda x: (self.digests.get(x.entry.name) != x.digest, places.get(x.entry.name, len(places)))
        )

    def changes(self) -> dict[str, str]:
        """Returns "changed", "new" or "gone" by name. Only files that have been written to are read."""
        present = self.selection._replace(paths=self.selection.on_disk())
        entries = {entry.name: entry for entry in list_entries(present, self.base, Counter())}
        changes = {
            name: "changed" if name in self.digests else "new"
            for name, entry in entries.items()
            if entry.stamp != self.stamps.get(name) and _digest(entry) != self.digests.get(name)
        }
        return changes | {name: "gone" for name in self.digests if name in self.stamps and name not in entries}


def _folder_of(path: str) -> str:
    return os.path.dirname(os.path.abspath(path))


def _count_in(folder: str, names: Iterable[str]) -> int:
    return sum(os.path.exists(os.path.join(folder, name)) for name in names)


def _digest(entry: Entry) -> str | None:
    if entry.size > MAX_TEXT_BYTES:  # as the index itself may be
        return None
    try:
        text = read_entry(entry, Counter())
    except NotText:
        return None
    return SourceFile(entry, text).digest if text else None
