"""Text: from bytes, in one normal form, and prose for generated documents."""

import codecs
import logging
import math
import unicodedata

import charset_normalizer

logger = logging.getLogger("sparse_kv")

# About 30 million tokens. It bounds the memory that a refusal takes.
MAX_TEXT_BYTES = 128 << 20
# The first that fits is taken. Among all encodings, short Windows-1252 texts are mostly misread.
ENCODINGS = ["utf_16", "utf_8", "cp1252"]


class NotText(ValueError):
    """A file that gives no text."""


def decode(name: str, data: bytes) -> str:
    """Returns the text of UTF-8, of UTF-16 with a byte order mark, or with a warning of Windows-1252."""
    # Without a threshold, text that looks like noise is not refused: code and tables often do.
    matches = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda x: ENCODINGS.index(x.encoding), default=None)
    if match is None or match.encoding == "cp1252":
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise NotText(f"{name} is not text in UTF-16, though it starts like that; save it as UTF-8")
        offset = len(data.decode(errors="replace").partition("\ufffd")[0].encode())
        if (marked := data.startswith(codecs.BOM_UTF8)) or match is None:
            expected = "UTF-8" if marked else "UTF-8 or Windows-1252"
            raise NotText(f"{name} is not text in {expected}: byte {offset} is invalid; save it as UTF-8")
        logger.warning("%s is not UTF-8 at byte %d, and is read as Windows-1252.", name, offset)
    if "\0" in (text := str(match)):
        raise NotText(f"{name} is not text: it holds NUL bytes")
    return text.removeprefix("\ufeff")


def normalized(text: str) -> str:
    """Gives text plain line ends and composed accents."""
    return composed(text.replace("\r\n", "\n").replace("\r", "\n"))


def composed(text: str) -> str:
    """Joins accents to their letters. macOS writes them apart, which would make other tokens of the same word."""
    return unicodedata.normalize("NFC", text)


def filler() -> str:
    """Technical prose that every Python has: the language reference."""
    from pydoc_data.topics import topics

    first = ["execmodel", "objects", "types", "exceptions", "import"]
    paragraphs = (part for name in first + sorted(topics) for part in topics.get(name, "").split("\n\n"))
    prose = (" ".join(part.split()) for part in paragraphs if "***" not in part and "===" not in part)
    return "\n".join(dict.fromkeys(part for part in prose if len(part) > 80))
