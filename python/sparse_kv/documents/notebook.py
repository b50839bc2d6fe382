"""A Jupyter notebook as Markdown: its cells, and those of their outputs that are text."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sparse_kv.documents.text import NotText, fenced
from sparse_kv.documents.webpage import page_text

INLINE_IMAGE = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=]+")  # as Colab pastes one into a cell
COLOR = re.compile(r"\x1b\[[\d;]*m")


def notebook_text(name: str, source: str) -> str:
    """Returns the cells in order, with each output after the code that made it."""
    notebook, remedy = json.loads(source), "open it in Jupyter, and save it again"
    try:
        if notebook["nbformat"] < 4:
            raise NotText(f"{name} is a notebook of the old format {notebook['nbformat']}; {remedy}")
        return "\n\n".join(part for cell in notebook["cells"] for part in _cell(name, cell))
    except (KeyError, TypeError) as error:
        raise NotText(f"{name} is JSON that does not follow the notebook format ({error!r}); {remedy}") from error


def _cell(name: str, cell: dict[str, Any]) -> Iterator[str]:
    if (source := _joined(cell["source"])).strip():
        yield fenced(source) if cell["cell_type"] == "code" else INLINE_IMAGE.sub("", source)
    for output in cell.get("outputs", ()):
        if (text := COLOR.sub("", _output(name, output))).strip():
            yield f"Output:\n{fenced(text)}"


def _output(name: str, output: dict[str, Any]) -> str:
    if output["output_type"] == "stream":
        return _joined(output["text"])
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    forms = {kind: _joined(content) for kind, content in output["data"].items() if kind.startswith("text/")}
    text = forms.get("text/markdown") or forms.get("text/latex") or forms.get("text/plain", "")
    if "text/html" in forms and re.fullmatch(r"(<.*>)?", text):  # the plain form only names an object
        return page_text(name, forms["text/html"]).strip() or text
    return text


def _joined(lines: str | list[str]) -> str:
    return "".join(lines).rstrip()
