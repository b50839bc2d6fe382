"""Documents: reading users' files, and prose for generated ones."""

import codecs
import contextlib
import sys
from pathlib import Path

BINARY_KINDS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive, such as a .docx file",
    b"\x1f\x8b": "a gzip archive",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"\xd0\xcf\x11\xe0": "an old Office document",
}


def read_document(source: str) -> str:
    """The text of a file, or of standard input for "-", with plain line ends."""
    name = "standard input" if source == "-" else source
    data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    kind = next((kind for start, kind in BINARY_KINDS.items() if data.startswith(start)), None)
    if kind:
        raise ValueError(f"{name} is {kind}, and needs to be plain text")
    text = _decode(data)
    if text is None or "\0" in text:
        raise ValueError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252")
    if not text.strip():
        raise ValueError(f"{name} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    marked = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if marked else ("utf-8-sig", "cp1252"):
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode(encoding)
    return None


def filler() -> str:
    """Technical prose that every Python has: the language reference."""
    from pydoc_data.topics import topics

    first = ["execmodel", "objects", "types", "exceptions", "import"]
    paragraphs = (part for name in first + sorted(topics) for part in topics.get(name, "").split("\n\n"))
    prose = (" ".join(part.split()) for part in paragraphs if "***" not in part and "===" not in part)
    return "\n".join(dict.fromkeys(part for part in prose if len(part) > 80))
