"""A docx file as Markdown, with its equations in LaTeX."""

import io
import itertools
import re
import zipfile
from typing import Any

from sparse_kv.documents.text import SUBSCRIPT, SUPERSCRIPT

MARKS = {"superscript": SUPERSCRIPT, "subscript": SUBSCRIPT}
STYLES, XML_PARTS = "word/styles.xml", (".xml", ".rels")
# Markdown's escape of a character, or else the code and equations in which a backslash is none.
ESCAPE = re.compile(
    r"\\(?P<plain>[!-/:-@\[-`{}~\n])|&(?P<ampersand>amp;)"
    r"|^ *(?P<fence>`{3,}|\$\$)\w*$(?s:.*?)^ *(?P=fence)$|(?P<mark>`+|(?<!\\\$)\$(?![\s$]))(?:\\.|[^\\\n])+?(?P=mark)",
    re.MULTILINE,
)


def docx_text(archive: zipfile.ZipFile) -> str:
    """Returns a document's body and notes, as they are with tracked changes accepted."""
    import anydoc

    markdown = anydoc.to_markdown_bytes(_with_script_marks(archive), "docx")
    return ESCAPE.sub(lambda found: "&" if found["ampersand"] else found["plain"] or found[0], markdown)


def _with_script_marks(archive: zipfile.ZipFile) -> bytes:
    """Returns a document's XML parts with marks around raised and lowered text, for which anydoc has no style."""
    from lxml import etree

    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    styles = etree.fromstring(archive.read(STYLES), parser) if STYLES in archive.namelist() else ()
    by_style = {style.get(_qualified(style, "styleId")): _property(style, "vertAlign") for style in styles}
    with zipfile.ZipFile(data := io.BytesIO(), "w") as copy:
        for name in filter(lambda name: name.endswith(XML_PARTS), archive.namelist()):
            content = archive.read(name)
            if name.startswith("word/"):
                for paragraph in (root := etree.fromstring(content, parser)).iter("{*}p"):
                    _mark_scripts(paragraph, by_style)
                content = etree.tostring(root, encoding="utf-8")
            copy.writestr(name, content)
    return data.getvalue()


def _mark_scripts(paragraph: Any, by_style: dict[str | None, str | None]) -> None:
    def mark_of(text: Any) -> str:
        run = text.getparent()
        style = _property(run, "rStyle")
        return MARKS.get(_property(run, "vertAlign") or (style and by_style.get(style)) or "", "")

    texts = paragraph.iter(_qualified(paragraph, "t"))
    own = (text for text in texts if text.text and next(text.iterancestors("{*}p")) is paragraph)  # not a text box's
    for mark, group in itertools.groupby(own, mark_of):  # Word splits a word into runs wherever it was edited
        if mark and (words := [text for text in group if text.text.strip()]):
            words[0].text = mark + words[0].text
            words[-1].text += mark


def _property(element: Any, name: str) -> str | None:
    """Returns one of the character properties of a run or a style."""
    found = element.find(f"{{*}}rPr/{{*}}{name}")
    return None if found is None else found.get(_qualified(found, "val"))


def _qualified(element: Any, name: str) -> str:
    """Returns a name in an element's namespace, which differs between strict and transitional files."""
    return element.tag[: element.tag.find("}") + 1] + name
