"""The text of PDF, docx, HTML and notebooks."""

import io
import json
import random
import sys
import zipfile

import docx
import pypdf
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from reportlab.pdfgen.canvas import Canvas

from files import names, write
from sparse_kv.documents import formats
from sparse_kv.documents.sources import Selection, gather, read_document

MERGED = [["Region", "Quarter", "Sum"], ["North", "Q1", "10"], ["", "Q2", "20"], ["Total", "", "30"]]


def pdf(*pages, password=None):
    canvas = Canvas(data := io.BytesIO())
    for text in pages:
        canvas.drawString(72, 720, text) if text else canvas.rect(72, 72, 100, 100, fill=1)
        canvas.showPage()
    canvas.save()
    if password is not None:
        writer = pypdf.PdfWriter(clone_from=data)
        writer.encrypt(password, "owner", algorithm="AES-256")
        writer.write(data := io.BytesIO())
    return data.getvalue()


def rows(markdown):
    """The cells of a Markdown table's rows, but for its rule and an empty header."""
    lines = (line for line in markdown.splitlines() if line.startswith("|") and line.strip("|- "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def text_of(document):
    document.save("a.docx")
    return read_document("a.docx").strip()


def page(markup):
    write({"a.html": markup})
    return read_document("a.html").strip()


def test_pdf_docx_and_html_become_text():
    document = docx.Document()
    document.add_paragraph("The port is 80 & <b>.")
    document.add_table(1, 2).rows[0].cells[1].text = "In a cell."
    document.save("a.docx")
    write({"a.pdf": pdf("The port is 80 & <b>.", "Page two."), "open.pdf": pdf("Not to be edited.", password="")})
    write({"a.html": "<style>p {}</style><script>x()</script><p>The port is <i>80</i> &amp; &lt;b&gt;.</p>"})
    assert read_document("a.pdf") == "The port is 80 & <b>.\n\nPage two."
    assert read_document("a.html").strip() == "The port is 80 & <b>."
    assert read_document("a.docx").startswith("The port is 80 & <b>.\n\n")
    assert rows(read_document("a.docx")) == [["", "In a cell."]]
    assert read_document("open.pdf") == "Not to be edited."


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", pdf("", ""), "without any text, as a scan is"),
        ("a.pdf", pdf("Secret.", password="sesame"), "is encrypted"),
        ("a.pdf", pdf("Cut.")[:300], "cannot be read"),
        ("a.docx", b"PK\x03\x04 cut", "cannot be read"),
        ("a.ipynb", b'{"cells": [', "a notebook that cannot be read"),
        ("a.ipynb", b'{"nbformat": 3, "worksheets": []}', "open it in Jupyter"),
        ("a.ipynb", b'{"nbformat": 4}', "does not follow the notebook format"),
    ],
    ids=["scanned", "encrypted", "cut pdf", "cut docx", "cut notebook", "old notebook", "no cells"],
)
def test_a_file_without_text_is_refused_by_itself_and_named_in_a_folder(name, content, cause, caplog):
    write({f"p/{name}": content, "p/b.txt": "b"})
    with pytest.raises(ValueError, match=f"{name} .*{cause}"):
        read_document(f"p/{name}")
    assert names("p") == ["p/b.txt"] and cause in caplog.text


def test_scanned_pages_among_others_get_a_warning(caplog):
    write({"a.pdf": pdf("Text.", "")})
    assert read_document("a.pdf") == "Text." and "no text on 1 of its 2 pages" in caplog.text


def test_a_missing_extra_is_named_and_html_still_reads(monkeypatch, caplog):
    write({"p/a.pdf": pdf("Text."), "a.html": "<p>Text.</p>"})
    for module in ("pypdf", "html_to_markdown"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=r"sparse-kv\[documents\]"):
        names("p")
    assert read_document("a.html") == "<p>Text.</p>" and "sparse-kv[documents]" in caplog.text


def test_a_docx_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(formats, "MAX_TEXT_BYTES", 1 << 20)
    with zipfile.ZipFile("a.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * (2 << 20))
    with pytest.raises(ValueError, match="over 1 MiB of markup"):
        read_document("a.docx")


def test_raised_and_lowered_text_in_a_docx_keeps_its_meaning():
    document = docx.Document()
    document.styles.add_style("Index", WD_STYLE_TYPE.CHARACTER).font.subscript = True
    paragraph = document.add_paragraph()
    for text, raised in [("10", False), ("6", True), (" or 2", False), ("n", True), ("+1", True), (" of H", False)]:
        paragraph.add_run(text).font.superscript = raised or None
    paragraph.add_run("2", "Index"), paragraph.add_run("O")
    cell = document.add_table(1, 1).cell(0, 0).paragraphs[0]
    cell.add_run("m"), setattr(cell.add_run("3").font, "superscript", True)
    text = text_of(document)
    assert text.startswith("10^6^ or 2^n+1^ of H~2~O\n") and rows(text) == [["m^3^"]]


def test_cells_beside_merged_ones_stay_in_their_columns():
    table = (document := docx.Document()).add_table(4, 3)
    for row, texts in zip(table.rows, MERGED, strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0)), table.cell(3, 0).merge(table.cell(3, 1))
    markup = "<table><tr><th>Region<th>Quarter<th>Sum<tr><td rowspan=2>North<td>Q1<td>10<tr><td>Q2<td>20"
    assert rows(text_of(document)) == rows(page(markup + "<tr><td colspan=2>Total<td>30</table>")) == MERGED


def test_an_equation_in_a_docx_is_latex_in_its_place():
    x, two = (f"<m:r><m:t>{text}</m:t></m:r>" for text in "x2")
    fraction = f"<m:f><m:num>{x}</m:num><m:den><m:rad><m:deg/><m:e>{two}</m:e></m:rad></m:den></m:f>"
    column = f"<m:m><m:mr><m:e>{x}</m:e></m:mr><m:mr><m:e>{two}</m:e></m:mr></m:m>"
    paragraph = (document := docx.Document()).add_paragraph("Pay $5 for ")
    for equation in (fraction, column):
        paragraph._p.append(parse_xml(f"<m:oMath {nsdecls('m')}>{equation}</m:oMath>"))
        paragraph.add_run(" *so* ")
    assert text_of(document) == r"Pay $5 for $\frac{x}{\sqrt{2}}$ *so* $\begin{matrix} x \\ 2 \end{matrix}$ *so*"


def test_a_docx_has_its_tracked_changes_accepted_and_its_lists_numbered():
    paragraph = (document := docx.Document()).add_paragraph("Price ", "List Number")
    for change, tag, text in [("del", "delText", 100), ("ins", "t", 200)]:
        run = f"<w:r><w:{tag}>{text}</w:{tag}></w:r>"
        paragraph._p.append(parse_xml(f'<w:{change} {nsdecls("w")} w:id="{text}" w:author="A">{run}</w:{change}>'))
    document.add_paragraph("Between."), document.add_paragraph("Term", "List Number")
    assert text_of(document) == "1. Price 200\n\nBetween.\n\n2. Term"


def test_what_markdown_would_escape_in_a_docx_stays_as_it_was_typed():
    rng, document = random.Random(0), docx.Document()
    pieces = [*"\\`*_[]<>#$~|&!-+.1a", " a ", "&amp;", "&lt;", "```", "$$", "C:\\dir"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 8))).strip() for _ in range(300)]
    texts = [text for text in texts if text.strip("\\")]  # anydoc takes a paragraph of backslashes for an empty one
    texts.append("two\nlines")
    for text in texts:
        document.add_paragraph(text)
    assert text_of(document).split("\n\n") == texts


def test_powers_and_equations_in_html_keep_their_meaning():
    equation = "<math><mfrac><mi>x</mi><msqrt><mn>2</mn></msqrt></mfrac></math>"
    assert page(f"<p>10<sup>6</sup> of H<sub>2</sub>O, or {equation}.") == f"10^6^ of H~2~O, or {equation}."


@pytest.mark.parametrize("tag", ["<font size=2>", "<p><font size=2>", "<div>", "<b>", "<span>"])
def test_html_with_unclosed_tags_and_text_after_its_end_is_whole(tag):
    words = [f"w{i}" for i in range(400)]
    markup = "<html><body>" + "".join(f"{tag}{word} " for word in words) + "</body></html> After."
    assert page(markup).split() == [*words, "After."]


def test_html_too_deep_to_read_whole_is_refused():
    with pytest.raises(ValueError, match=r"a\.html is HTML that cannot be read whole .*depth"):
        page("<div>word " * 3000)


def test_a_page_keeps_its_forms_and_menus_and_drops_the_bytes_of_images():
    image = '<img alt="A plot" src="data:image/png;base64,iVBORw0KGgo=">'
    assert page(f"<nav>Menu</nav><form><p>Body</p></form>{image}").split() == ["Menu", "Body", "A", "plot"]


def test_html_in_a_folder_is_source_code():
    source = '<h1>Hello</h1>\n<form action="/login"><input name="user"></form>\n<script>start()</script>'
    write({"site/index.html": source, "site/app.py": "app"})
    assert gather(Selection(["site"])).sections()[1] == f"\n\nFile: site/index.html\n\n{source}"
    assert read_document("site/index.html").strip() == "# Hello"


def test_a_page_that_its_script_fills_is_refused_with_the_cause():
    with pytest.raises(ValueError, match="shows no text; to read its source, give its folder"):
        page('<div id="app"></div><script>start()</script>')


def test_a_page_saved_as_one_web_archive_is_refused():
    write({"a.mhtml": "MIME-Version: 1.0\nContent-Transfer-Encoding: quoted-printable\n\n<p>caf=C3=A9"})
    with pytest.raises(ValueError, match=r"a\.mhtml is a web archive; give .*HTML"):
        read_document("a.mhtml")


@pytest.mark.parametrize(
    ("name", "start"), [("a.pdf", b"\n"), ("download", b"\xef\xbb\xbf\r\n"), ("A.PDF", b"Notice: no such index\n")]
)
def test_a_pdf_may_have_bytes_before_its_header(name, start):
    write({name: start + pdf("Text."), "a.txt": "A PDF starts with %PDF-1.7."})
    assert read_document(name) == "Text." and read_document("a.txt") == "A PDF starts with %PDF-1.7."


@pytest.mark.parametrize("by_rise", [False, True])
@pytest.mark.parametrize("angle", [0, 90])
def test_raised_and_lowered_text_in_a_pdf_keeps_its_meaning(by_rise, angle):
    (canvas := Canvas("a.pdf")).translate(300, 300), canvas.rotate(angle), canvas.scale(0.5, 0.5)
    text, x = canvas.beginText(), 0
    parts = [("10", 0), ("6", 8), (" or 2", 0), ("n", 8), ("+1", 8), (" of H", 0), ("2", -2), ("O ", 0), ("small", 0.1)]
    for part, shift in parts:
        text.setFont("Helvetica", size := 14 if shift else 20)
        text.setRise(shift) if by_rise else text.setTextOrigin(x, shift)
        text.textOut(part)
        x += canvas.stringWidth(part, "Helvetica", size)
    canvas.drawText(text), canvas.setFont("Helvetica", 9), canvas.drawString(0, -30, "A note."), canvas.save()
    assert read_document("a.pdf") == "10^6^ or 2^n+1^ of H~2~O small\nA note."


def test_a_pdfs_embedded_text_comes_once():
    (canvas := Canvas("a.pdf")).beginForm("stamp"), canvas.drawString(72, 700, "Stamp."), canvas.endForm()
    canvas.drawString(72, 720, "Before."), canvas.doForm("stamp"), canvas.drawString(72, 680, "After."), canvas.save()
    assert read_document("a.pdf").split() == ["Before.", "Stamp.", "After."]


def test_a_pdf_form_gives_what_was_filled_in():
    (canvas := Canvas("a.pdf")).drawString(72, 720, "Application")
    canvas.acroForm.textfield(name="Surname", value="Quill"), canvas.acroForm.textfield(name="Title")
    canvas.showPage(), canvas.save()
    assert read_document("a.pdf") == "Application\n\nSurname: Quill"


def test_a_notebook_gives_its_cells_and_their_text_without_images():
    image = "iVBORw0KGgo" * 50
    outputs = [
        {"output_type": "stream", "text": ["\x1b[1mloss\x1b[0m 0.25\n", "done\n"]},
        {"output_type": "display_data", "data": {"image/png": image, "text/plain": ["<Figure>"]}},
        {"output_type": "execute_result", "data": {"text/html": "<p>Styled</p>", "text/plain": "<Styler at 0x1>"}},
        {"output_type": "execute_result", "data": {"text/html": "<p>Twice</p>", "text/plain": "42"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'x'", "traceback": ["\x1b[31m---"]},
    ]
    cells = [
        {"cell_type": "markdown", "source": f"# Café ![plot](data:image/png;base64,{image})"},
        {"cell_type": "code", "source": ["if x:\n", "    plot()"], "outputs": outputs},
        {"cell_type": "code", "source": [], "outputs": []},
    ]
    write({"p/a.ipynb": json.dumps({"nbformat": 4, "cells": cells})})
    shown = (f"Output:\n```\n{x}\n```" for x in ("loss 0.25\ndone", "<Figure>", "Styled", "42", "KeyError: 'x'"))
    expected = "\n\n".join(["# Café ![plot]()", "```\nif x:\n    plot()\n```", *shown])
    assert read_document("p/a.ipynb") == expected and read_document("p") == f"File: p/a.ipynb\n\n{expected}"
