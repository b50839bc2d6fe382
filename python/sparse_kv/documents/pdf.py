"""The text of a PDF. Raised and lowered text is marked as in docx and HTML, or 10⁶ would read as 106."""

import logging
import math
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from sparse_kv.documents.text import MAX_TEXT_BYTES, SUBSCRIPT, SUPERSCRIPT, NotText

logger = logging.getLogger("sparse_kv")

# Relative to the size of the text before it: the largest size of a script, and how far it leaves the baseline.
# Small text that is centred beside it, as in a table's row, rises less.
SCRIPT_SIZE, MIN_RISE, MIN_DROP, MAX_SHIFT = 0.9, 0.22, 0.05, 0.7
SHOWING = (b"Tj", b"TJ", b"'", b'"')


class Run(NamedTuple):
    """Text in one font, with its baseline and size on the page."""

    text: str
    baseline: float
    size: float


def pdf_text(name: str, file: BinaryIO) -> str:
    """Returns a PDF's pages, and then its filled form fields."""
    return "\n\n".join(_parts(name, file))


def _parts(name: str, file: BinaryIO) -> Iterator[str]:
    import pypdf

    reader, size, blank = pypdf.PdfReader(file), 0, 0
    if reader.is_encrypted and not reader.decrypt(""):  # one that only forbids editing has an empty password
        raise NotText(f"{name} is a PDF that is encrypted; save a copy without the password")
    for page in reader.pages:
        if not (text := "".join(_with_scripts(_runs(page))).strip()):
            blank += 1
        elif (size := size + len(text)) > MAX_TEXT_BYTES:
            raise NotText(f"{name} is a PDF with over {MAX_TEXT_BYTES >> 20} MiB of text; split it")
        else:
            yield text
    if not size:
        raise NotText(f"{name} is a PDF without any text, as a scan is; run OCR on it first")
    if blank:
        logger.warning("%s has no text on %d of its %d pages. Scans need OCR.", name, blank, len(reader.pages))
    if filled := {field: x.value for field, x in (reader.get_fields() or {}).items() if x.value}:  # on no page's text
        yield "\n".join(f"{field}: {value}" for field, value in filled.items() if isinstance(value, str | list))


def _runs(page: Any) -> Iterator[Run]:
    """Yields pypdf's text of a page, in runs."""
    runs, rise, shown_rise = list[Run](), 0.0, 0.0

    def on_operator(operator: bytes, operands: list[Any], *_: Any) -> None:
        nonlocal rise, shown_rise
        rise = float(operands[0]) if operator == b"Ts" and operands else rise
        shown_rise = rise if operator in SHOWING else shown_rise

    def on_text(text: str, page_matrix: list[float], text_matrix: list[float], _: Any, font_size: float) -> None:
        (a, b, c, d, e, f), (*_, up_x, up_y, x, y) = page_matrix, text_matrix
        up = up_x * a + up_y * c, up_x * b + up_y * d
        scale = math.hypot(*up) or 1
        baseline = ((x * a + y * c + e) * up[0] + (x * b + y * d + f) * up[1]) / scale
        runs.append(Run(text, baseline + shown_rise * scale, font_size * scale))

    text, end = page.extract_text(visitor_operand_before=on_operator, visitor_text=on_text), 0
    for run in runs:
        if run.text and text.startswith(run.text, end):  # pypdf reports an embedded form's text a second time
            end += len(run.text)
            yield run
    yield Run(text[end:], 0, 0)


def _with_scripts(runs: Iterator[Run]) -> Iterator[str]:
    """Yields the runs' text, with ^ around what is smaller and higher than its line, and ~ around what is lower."""
    line, mark, gap = None, "", ""
    for run in runs:
        body = run.text.strip()
        before, _, after = run.text.partition(body) if body else (run.text, "", "")
        gap += before
        if body:
            own = "" if line is None or "\n" in gap + body else _mark(run, line)
            yield gap + body if own == mark else mark + gap + own + body
            line, mark, gap = line if own else None if "\n" in body else run, own, after
    yield mark + gap


def _mark(run: Run, line: Run) -> str:
    shift = run.baseline - line.baseline
    if run.size >= SCRIPT_SIZE * line.size or abs(shift) >= MAX_SHIFT * line.size:
        return ""
    return SUPERSCRIPT if shift > MIN_RISE * line.size else SUBSCRIPT if shift < -MIN_DROP * line.size else ""
