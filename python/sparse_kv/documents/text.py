"""Text: from bytes, in one normal form, and prose for generated documents."""

import logging
import re
import unicodedata

import chardet

logger = logging.getLogger("sparse_kv")

# About 30 million tokens. It bounds the memory that a refusal takes.
MAX_TEXT_BYTES = 128 << 20
# Rarer ones are left out, since a text with few accents is often mistaken for them.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "iso8859-1", "iso8859-2", "koi8-r"]
ENCODINGS += ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"]
ENCODINGS += ["gb18030", "big5hkscs", "cp932", "euc_jis_2004", "iso2022_jp_2", "cp949"]
# A guess from less evidence takes "£5" for Polish and "à" for Russian. Nearly every such file is in Windows-1252.
MIN_CONFIDENCE, MIN_DISTINCT_BYTES = 0.05, 4
SUPERSCRIPT, SUBSCRIPT = "^", "~"  # around such text, as in Pandoc's Markdown
EXTRA = "the 'documents' extra: pip install 'sparse-kv[documents]'"


class NotText(ValueError):
    """A file that gives no text."""


def decode(name: str, data: bytes) -> str:
    """Returns the text of bytes in one of the ENCODINGS."""
    guess = chardet.detect(data, include_encodings=ENCODINGS, max_bytes=len(data) + 1, prefer_superset=True)
    encoding = guess["encoding"] or "UTF-8"  # it names none for a text full of control characters
    is_guessed = not data.isascii() and not encoding.lower().startswith("utf")
    if is_guessed and (guess["confidence"] < MIN_CONFIDENCE or sum(x > 127 for x in set(data)) < MIN_DISTINCT_BYTES):
        encoding = "Windows-1252"
    try:
        text = data.decode(encoding := encoding.removesuffix("-SIG"))  # which would count bytes from after the mark
    except UnicodeDecodeError as error:
        raise NotText(f"{name} is not text in {encoding}: byte {error.start} is invalid; save it as UTF-8") from None
    if "\0" in text:
        raise NotText(f"{name} is not text: it holds NUL bytes")
    if is_guessed:
        offset = len(data.decode(errors="replace").partition("\ufffd")[0].encode())
        logger.warning("%s is not UTF-8 at byte %d, and is read as %s.", name, offset, encoding)
    return text.removeprefix("\ufeff")


def normalized(text: str) -> str:
    """Gives text plain line ends and composed accents."""
    return composed(text.replace("\r\n", "\n").replace("\r", "\n"))


def composed(text: str) -> str:
    """Joins accents to their letters. macOS writes them apart, which would make other tokens of the same word."""
    return unicodedata.normalize("NFC", text)


def fenced(text: str, least: int = 3) -> str:
    """Returns text as a Markdown code block, between more backticks than the text has in a row."""
    fence = "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def filler() -> str:
    """Technical prose that every Python has: the language reference."""
    from pydoc_data.topics import topics

    first = ["execmodel", "objects", "types", "exceptions", "import"]
    paragraphs = (part for name in first + sorted(topics) for part in topics.get(name, "").split("\n\n"))
    prose = (" ".join(part.split()) for part in paragraphs if "***" not in part and "===" not in part)
    return "\n".join(dict.fromkeys(part for part in prose if len(part) > 80))
