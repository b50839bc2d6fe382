"""Documents: reading users' files, and prose for generated ones."""

import codecs
import logging
import sys
import unicodedata
from pathlib import Path

from sparse_kv.cache.io.tensor_file import starts_like_saved_cache

logger = logging.getLogger("sparse_kv")

BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "UTF-8", codecs.BOM_UTF16_LE: "UTF-16", codecs.BOM_UTF16_BE: "UTF-16"}
BINARY_KINDS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive, such as a .docx file",
    b"\x1f\x8b": "a gzip archive",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"\xd0\xcf\x11\xe0": "an old Office document",
    b"{\\rtf": "an RTF document",
}


def read_document(source: str) -> str:
    """The text of a file, or of standard input for "-", with plain line ends."""
    name = "standard input" if source == "-" else source
    data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    if starts_like_saved_cache(data):
        raise ValueError(f"{name} is a safetensors file, such as a saved cache, and needs to be plain text")
    kind = next((kind for start, kind in BINARY_KINDS.items() if data.startswith(start)), None)
    if kind:
        raise ValueError(f"{name} is {kind}, and needs to be plain text")
    text = _decode(name, data)
    if not text.strip():
        raise ValueError(f"{name} is empty")
    return composed(text.replace("\r\n", "\n").replace("\r", "\n"))


def composed(text: str) -> str:
    """Joins accents to their letters. macOS writes them apart, which would make other tokens of the same word."""
    return unicodedata.normalize("NFC", text)


def _decode(name: str, data: bytes) -> str:
    marked = next((encoding for mark, encoding in BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    for encoding in (marked,) if marked else ("UTF-8", "Windows-1252"):
        try:
            text = data.decode(encoding).removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            offset = error.start
            continue
        if "\0" in text:
            raise ValueError(f"{name} is not text: it holds NUL bytes, as binary files and UTF-16 without a BOM do")
        if encoding == "Windows-1252":
            logger.warning("%s is not UTF-8 at byte %d, and is read as Windows-1252.", name, offset)
        return text
    raise ValueError(f"{name} is not text in {marked or 'UTF-8 or Windows-1252'}: byte {offset} is invalid")


def filler() -> str:
    """Technical prose that every Python has: the language reference."""
    from pydoc_data.topics import topics

    first = ["execmodel", "objects", "types", "exceptions", "import"]
    paragraphs = (part for name in first + sorted(topics) for part in topics.get(name, "").split("\n\n"))
    prose = (" ".join(part.split()) for part in paragraphs if "***" not in part and "===" not in part)
    return "\n".join(dict.fromkeys(part for part in prose if len(part) > 80))
