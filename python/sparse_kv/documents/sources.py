"""Gathering users' files and folders into named texts."""

import functools
import heapq
import io
import logging
import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

import xxhash

from sparse_kv.documents import formats
from sparse_kv.documents.folders import FolderWalk
from sparse_kv.documents.text import MAX_TEXT_BYTES, NotText, composed, fenced

logger = logging.getLogger("sparse_kv")

STANDARD_INPUT = "-"
HEADING, FENCE_LENGTH = "File: ", 4
# A line that would pass for the next file's heading, or a start that would pass for the fence around such a text.
LIKE_OUR_WORDING = re.compile(rf"^{HEADING}|\A`{{{FENCE_LENGTH}}}", re.MULTILINE)


class Selection(NamedTuple):
    """The files and folders that a user has asked for."""

    paths: Sequence[str]
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def on_disk(self) -> list[str]:
        """Returns the absolute paths of those that can be read again, as pipes cannot."""
        paths = (path for path in self.paths if path != STANDARD_INPUT)
        return [os.path.abspath(path) for path in paths if os.path.isfile(path) or os.path.isdir(path)]

    def base(self) -> str:
        """Returns the folder that names start from: the working one if it holds them all."""
        here, paths = os.getcwd(), self.on_disk()
        inside = os.path.commonpath([here, *paths]) == here
        return here if inside else os.path.commonpath([os.path.dirname(path) for path in paths])


class Entry(NamedTuple):
    """A file that has not been read yet."""

    name: str  # by which a prompt cites it
    path: str
    size: int
    stamp: str | None  # it changes with any write; a pipe has none
    named: bool  # by the user, and not found in a folder


@dataclass
class SourceFile:
    """A file's text."""

    entry: Entry
    text: str

    @functools.cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.text.strip().encode())

    def section(self) -> str:
        """Returns the text under its name. It is fenced if a part of it could be taken for another file."""
        text = self.text.rstrip().lstrip("\n")
        return f"{HEADING}{self.entry.name}\n\n{fenced(text, FENCE_LENGTH) if LIKE_OUR_WORDING.search(text) else text}"


@dataclass
class Sources:
    """The texts of a selection, in the order of the prompt."""

    selection: Selection
    base: str
    files: list[SourceFile] = field(default_factory=list)
    passed_over: list[Entry] = field(default_factory=list)  # files in folders that could not be read
    skipped: Counter[str] = field(default_factory=Counter)  # by the reason

    def sections(self) -> list[str]:
        """Returns the document in parts, each under its file's name. A file that was given alone needs no heading."""
        first = self.files[0].text.strip()
        if len(self.selection.paths) == 1 and self.files[0].entry.named and not first.startswith(HEADING):
            return [first]
        return ["\n\n" * bool(i) + file.section() for i, file in enumerate(self.files)]

    def remedy(self) -> str:
        """Says how to make the document shorter."""
        return _remedy([(file.entry.name, len(file.text.encode())) for file in self.files])


def list_entries(selection: Selection, base: str, skipped: Counter[str]) -> Iterator[Entry]:
    """Yields each file once: in the order of the paths, and within a folder by name."""
    walk, seen = FolderWalk(base, selection.include, selection.exclude), set[str]()
    for given in selection.paths:
        if given == STANDARD_INPUT:
            yield Entry("standard input", given, 0, None, True)
            continue
        if not (stat.S_ISDIR(mode := os.stat(given).st_mode) or stat.S_ISREG(mode)):  # a pipe or a device
            yield Entry(_name(given), given, 0, None, True)
            continue
        paths = walk.files(os.path.abspath(given)) if stat.S_ISDIR(mode) else [given]
        for path in paths:
            if (whole := os.path.abspath(path)) not in seen:
                seen.add(whole)
                own = os.stat(path)
                stamp = f"{own.st_size} {own.st_mtime_ns} {own.st_ctime_ns}"
                yield Entry(_name(os.path.relpath(whole, base)), path, own.st_size, stamp, path is given)
    skipped += walk.skipped


def gather(selection: Selection, base: str | None = None) -> Sources:
    """Reads a selection. A file without text is refused if it was named, and skipped if it lies in a folder.

    Names start from `base`, if it is given.
    """
    sources = Sources(selection, base or selection.base())
    entries = list(list_entries(selection, sources.base, sources.skipped))
    if sum(entry.size for entry in entries) > MAX_TEXT_BYTES:
        _check_size([(x.name, x.size) for x in entries if x.stamp and _format_of(x) in (formats.TEXT, formats.HTML)])
    size = 0
    for entry in entries:
        if text := read_entry(entry, sources.skipped):
            sources.files.append(SourceFile(entry, text))
            if (size := size + len(text)) > MAX_TEXT_BYTES:
                _check_size([(file.entry.name, len(file.text)) for file in sources.files])
        elif text is None:
            sources.passed_over.append(entry)
    if not sources.files:
        skipped = f" (skipped: {counted(sources.skipped)})" if sources.skipped else ""
        raise ValueError(f"there is no text in {', '.join(selection.paths)}{skipped}")
    return sources


def read_document(path: str) -> str:
    """Returns the text of a file or a folder, or of standard input for "-"."""
    sources = gather(Selection([path]))
    return sources.files[0].text if sources.files[0].entry.named else "".join(sources.sections())


def read_entry(entry: Entry, skipped: Counter[str]) -> str | None:
    """Returns a file's text. A file in a folder is counted as skipped if it has none ("") or is unreadable (None)."""
    with _open(entry) as file:
        kind, text = formats.format_of(entry.name, file.read(formats.HEAD_BYTES)), ""
        if kind == formats.HTML and not entry.named:  # in a folder it is source code, with scripts and templates
            kind = formats.TEXT
        file.seek(0)
        try:
            if kind in formats.READABLE:
                text = formats.extract(entry.name, kind, file)
        except NotText as error:
            if entry.named:
                raise
            logger.warning("Skipped: %s.", error)
            skipped["unreadable"] += 1
            return None
    if text.strip():
        return text
    if entry.named and kind == formats.HTML and entry.size:
        raise NotText(f"{entry.name} is HTML that shows no text; to read its source, give its folder")
    if entry.named and kind in formats.READABLE:
        raise NotText(f"{entry.name} is empty")
    if entry.named:
        raise NotText(f"{entry.name} is {kind}; give plain text, PDF, docx, HTML or a notebook")
    skipped["empty" if kind in formats.READABLE else "binary"] += 1
    return ""


def counted(skipped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()))


def _open(entry: Entry) -> BinaryIO:
    if entry.stamp is not None:
        return open(entry.path, "rb")
    if entry.path == STANDARD_INPUT:
        data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
    else:
        with open(entry.path, "rb") as pipe:
            data = pipe.read(MAX_TEXT_BYTES + 1)
    _check_size([(entry.name, len(data))])
    return io.BytesIO(data)


def _format_of(entry: Entry) -> str:
    with _open(entry) as file:
        return formats.format_of(entry.name, file.read(formats.HEAD_BYTES))


def _name(path: str) -> str:
    """Makes one line of valid text of a path."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in composed(path))


def _check_size(sizes: list[tuple[str, int]]) -> None:
    if sum(size for _, size in sizes) > MAX_TEXT_BYTES:
        limit = f"{MAX_TEXT_BYTES >> 20} MiB"
        raise ValueError(f"there is over {limit} of text, which no model's context holds; {_remedy(sizes)}")


def _remedy(sizes: list[tuple[str, int]]) -> str:
    if len(sizes) == 1:
        return f"give only a part of {sizes[0][0]}"
    largest = ", ".join(f"{name} ({size / 1e3:,.0f} kB)" for name, size in heapq.nlargest(5, sizes, lambda x: x[1]))
    return f"leave files out, in folders with --exclude. The largest are {largest}"
