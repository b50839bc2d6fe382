"""Telling a file's format, and taking the text out of PDF, docx and HTML."""

import codecs
import logging
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from sparse_kv.cache.io.signature import starts_like_saved_cache
from sparse_kv.documents.text import MAX_TEXT_BYTES, NotText, decode, normalized

logger = logging.getLogger("sparse_kv")

HEAD_BYTES = 8192  # that tell the format
TEXT, HTML, PDF, DOCX = "text", "HTML", "a PDF", "a docx file"
READABLE = (TEXT, HTML, PDF, DOCX)
ZIP = b"PK\x03\x04"
SIGNATURES = {
    b"%PDF-": PDF,
    ZIP: "a zip archive",
    b"\x1f\x8b": "a gzip archive",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office document",
    b"{\\rtf": "an RTF document",
}
EXTRA = "the 'documents' extra: pip install 'sparse-kv[documents]'"


def format_of(name: str, head: bytes) -> str:
    """Tells a file's format from its name and first bytes: one of READABLE, or else a description for an error."""
    if starts_like_saved_cache(head):
        return "a safetensors file, such as a saved cache"
    if head.startswith(ZIP) and name.lower().endswith(".docx"):
        return DOCX
    if kind := next((kind for start, kind in SIGNATURES.items() if head.startswith(start)), None):
        return kind
    if b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "not text: it holds NUL bytes, as binary files and UTF-16 without a BOM do"
    return HTML if name.lower().endswith((".html", ".htm", ".xhtml")) else TEXT


def extract(name: str, kind: str, file: BinaryIO) -> str:
    """Returns the text of a file of a READABLE format."""
    if kind in (TEXT, HTML):
        text = decode(name, file.read())
        return normalized(_html(name, text) if kind == HTML else text)
    try:
        return normalized("\n\n".join(_pdf_pages(name, file)) if kind == PDF else _docx(name, file))
    except ImportError as error:
        raise ValueError(f"{name} is {kind}, and reading that needs {EXTRA}") from error
    except NotText:
        raise
    except Exception as error:  # the readers raise nearly anything for a damaged file
        raise NotText(f"{name} is {kind} that cannot be read ({error}); save it again, or as text") from error


def _html(name: str, markup: str) -> str:
    try:
        import inscriptis
    except ImportError:
        logger.warning("%s is read with its markup. Taking only the text needs %s", name, EXTRA)
        return markup
    return str(inscriptis.get_text(markup))


def _pdf_pages(name: str, file: BinaryIO) -> Iterator[str]:
    import pypdf

    reader, size, blank = pypdf.PdfReader(file), 0, 0
    if reader.is_encrypted and not reader.decrypt(""):  # one that only forbids editing has an empty password
        raise NotText(f"{name} is a PDF that is encrypted; save a copy without the password")
    for page in reader.pages:
        if not (text := page.extract_text().strip()):
            blank += 1
        elif (size := size + len(text)) > MAX_TEXT_BYTES:
            raise NotText(f"{name} is a PDF with over {MAX_TEXT_BYTES >> 20} MiB of text; split it")
        else:
            yield text
    if not size:
        raise NotText(f"{name} is a PDF without any text, as a scan is; run OCR on it first")
    if blank:
        logger.warning("%s has no text on %d of its %d pages. Scans need OCR.", name, blank, len(reader.pages))


def _docx(name: str, file: BinaryIO) -> str:
    import inscriptis
    import mammoth

    with zipfile.ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml")) > MAX_TEXT_BYTES:
            raise NotText(f"{name} is a docx file with over {MAX_TEXT_BYTES >> 20} MiB of markup; split it")
    return str(inscriptis.get_text(mammoth.convert_to_html(file, convert_image=lambda _: []).value))
