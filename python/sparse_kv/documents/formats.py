"""Telling a file's format, and taking the text out of it."""

import codecs
import os
import zipfile
from typing import BinaryIO

from sparse_kv.cache.io.signature import starts_like_saved_cache
from sparse_kv.documents.notebook import notebook_text
from sparse_kv.documents.pdf import pdf_text
from sparse_kv.documents.text import EXTRA, MAX_TEXT_BYTES, NotText, decode, normalized
from sparse_kv.documents.webpage import page_text
from sparse_kv.documents.word import XML_PARTS, docx_text

HEAD_BYTES = 8192  # that tell the format
TEXT, HTML, NOTEBOOK, PDF, DOCX = "text", "HTML", "a notebook", "a PDF", "a docx file"
READABLE = (TEXT, HTML, NOTEBOOK, PDF, DOCX)
ZIP, PDF_START = b"PK\x03\x04", b"%PDF-"
SIGNATURES = {
    ZIP: "a zip archive, as xlsx, pptx, odt and epub files are",
    b"\x1f\x8b": "a gzip archive",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office document",
    b"{\\rtf": "an RTF document",
}
ENDINGS = {".ipynb": NOTEBOOK} | dict.fromkeys((".html", ".htm", ".xhtml"), HTML)
ENDINGS |= dict.fromkeys((".mht", ".mhtml"), "a web archive")


def format_of(name: str, head: bytes) -> str:
    """Tells a file's format from its name and first bytes: one of READABLE, or else a description for an error."""
    ending = os.path.splitext(name)[1].lower()
    if starts_like_saved_cache(head):
        return "a safetensors file, such as a saved cache"
    if head.startswith(ZIP) and ending in (".docx", ".docm", ".dotx"):
        return DOCX
    if kind := next((kind for start, kind in SIGNATURES.items() if head.startswith(start)), None):
        return kind
    # Downloads and mail leave bytes before a PDF's header, and viewers pass over them.
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(PDF_START) or (ending == ".pdf" and PDF_START in head):
        return PDF
    if b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "not text: it holds NUL bytes, as binary files and UTF-16 without a BOM do"
    return ENDINGS.get(ending, TEXT)


def extract(name: str, kind: str, file: BinaryIO) -> str:
    """Returns the text of a file of a READABLE format."""
    try:
        return normalized(_read(name, kind, file))
    except ImportError as error:
        raise ValueError(f"{name} is {kind}, and reading that needs {EXTRA}") from error
    except (NotText, MemoryError):
        raise
    except Exception as error:  # the readers raise nearly anything for a damaged file
        raise NotText(f"{name} is {kind} that cannot be read ({error}); save it again, or as text") from error


def _read(name: str, kind: str, file: BinaryIO) -> str:
    if kind == PDF:
        return pdf_text(name, file)
    if kind == DOCX:
        return _docx(name, file)
    text = decode(name, file.read())
    if kind == TEXT or not text.strip():
        return text
    return page_text(name, text) if kind == HTML else notebook_text(name, text)


def _docx(name: str, file: BinaryIO) -> str:
    with zipfile.ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist() if part.filename.endswith(XML_PARTS)) > MAX_TEXT_BYTES:
            raise NotText(f"{name} is a docx file with over {MAX_TEXT_BYTES >> 20} MiB of markup; split it")
        return docx_text(archive)
