"""Gathering files and folders into text."""

import codecs
import io
import os
import random
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import docx
import pypdf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reportlab.pdfgen.canvas import Canvas

from sparse_kv.documents import formats
from sparse_kv.documents.sources import Selection, gather, read_document
from sparse_kv.documents.text import decode

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


def write(files):
    for name, content in files.items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)


def names(*paths, **patterns):
    return [file.entry.name for file in gather(Selection(paths, **patterns)).files]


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


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text(st.characters(exclude_characters="\0\ufeff", codec="utf-8")), st.integers(1, 300))
def test_any_unicode_text_decodes_exactly(text, repeats):
    text *= repeats
    marked = [codecs.BOM_UTF16_BE + text.encode("utf-16-be"), text.encode("utf-16"), text.encode("utf-8-sig")]
    assert {decode("a", data) for data in (text.encode(), *marked)} == {text}


@pytest.mark.parametrize("text", ["é", "£5", "Größe", "“a” …", "# coding: shift_jis\né", "+/v8 é", "±§¶" * 999])
def test_short_and_odd_texts_decode_in_both_encodings(text):
    assert decode("a", text.encode("cp1252")) == decode("a", text.encode()) == text


@pytest.mark.parametrize(
    "text",
    [
        '# café\nopen(path, encoding="windows-1252")',
        '<meta charset="koi8-r">é',
        "# -*- coding: gbk -*-\n中文",
        "GIF89a é",
        "\x1b[31mé\x1b(B\x1b[m",
        "a" * 300_000 + "é",
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_utf8_that_decodes_is_utf8_whatever_it_says(text, caplog):
    assert decode("a", text.encode()) == text and not caplog.text


CHINESE = "这份报告说明了数据库的备份方法。每天晚上十点系统会把所有文件复制到另一台机器上。\n"
JAPANESE = "この報告書はデータベースのバックアップ方法を説明します。毎晩十時に、すべてのファイルをコピーします。\n"
RUSSIAN = "Каждый вечер система копирует все файлы на другую машину и проверяет, что они целы.\n"


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("gbk", CHINESE),
        ("big5", "這份報告說明了資料庫的備份方法。每天晚上十點系統會把所有檔案複製到另一台機器上。\n"),
        *((encoding, JAPANESE) for encoding in ("iso2022_jp", "shift_jis", "euc_jp")),
        ("euc_kr", "이 보고서는 데이터베이스를 백업하는 방법을 설명합니다.\n"),
        *((encoding, RUSSIAN) for encoding in ("koi8_r", "cp1251")),
        ("cp1252", "Chaque soir, le système copie les fichiers — même les plus gros — à côté, pour 5 €.\n"),
        ("cp1252", "Il va à Paris.\n"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_a_page_in_an_older_encoding_reads(encoding, line, caplog):
    write({"a.txt": (line * 20).encode(encoding)})
    assert read_document("a.txt") == line * 20
    assert ("is read as" in caplog.text) == (encoding != "iso2022_jp")  # whose escapes leave no doubt


@pytest.mark.parametrize("data", [b"a\x81", codecs.BOM_UTF16_LE + b"a", b"a" * 9000 + b"\0"])
def test_bytes_that_are_no_text_are_refused(data):
    with pytest.raises(ValueError, match="a is not text"):
        decode("a", data)


def test_a_folder_gives_its_text_files_in_order_and_counts_the_rest():
    write(
        {"outside.txt": "secret", "p/.git/config": "x", "p/.env": "x", "p/.gitignore": "\ufeffbuild/\r\n*.log\r\n!\r\n"}
    )
    write({"p/z.py": "z", "p/a/b.md": "b", "p/B.txt": "B", "p/build/out.txt": "x", "p/a/run.log": "x"})
    write({"p/tool": b"\x7fELF\0", "p/empty.py": "", "p/odd.txt": b"\x81"})
    os.symlink(".", "p/loop"), os.symlink("../outside.txt", "p/out.txt"), os.symlink("gone", "p/broken")
    os.mkfifo("p/pipe")
    sources = gather(Selection(["p/"]))
    assert "".join(sources.sections()) == "File: p/B.txt\n\nB\n\nFile: p/a/b.md\n\nb\n\nFile: p/z.py\n\nz"
    assert sources.skipped == {"hidden": 3, "ignored": 2, "linked": 3, "binary": 2, "empty": 1, "unreadable": 1}


@needs_git
@pytest.mark.parametrize("seed", range(40))
def test_a_folder_in_a_repository_has_the_files_that_git_lists(seed):
    rng, folders = random.Random(seed), ["", "s/", "s/a/", "s/a/b/", "s/b/"]
    patterns = ["*.x", "!f.x", "a/", "!a/", "/g.y", "b/*.y", "**/b/f.x", "g.*", "!g.y", "b", "s/a/f.x"]
    patterns += ["a/**", "!a/h.z", "!*/", "a/*", "!/a/b/", "# h.z"]
    write({folder + name: "text" for folder in folders for name in ("f.x", "g.y", "h.z")} | {"s/kept": "text"})
    subprocess.run(["git", "init", "-q"], check=True)
    write(
        {
            name: "\n".join(rng.sample(patterns, 3))
            for name in [".git/info/exclude", *(x + ".gitignore" for x in folders)]
        }
    )
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard", "s"], text=True).split()
    assert sorted(names("s")) == sorted(name for name in listed if not name.endswith(".gitignore"))


def git(*arguments):
    return subprocess.check_output(["git", *arguments], text=True).split()


@needs_git
@pytest.mark.parametrize("seed", range(40))
def test_a_folder_outside_a_repository_has_the_files_that_git_would_list(seed):
    rng, folders = random.Random(seed), ["s/", "s/a/", "s/a/b/", "s/b/"]
    patterns = ["*.x", "!f.x", "a/", "!a/", "/g.y", "b/*.y", "**/b/f.x", "g.*", "!g.y", "b", "a/**", "!a/**/"]
    patterns += ["!a/**/*.x", "!a/h.z", "!*/", "a/*", "!/a/b/", "# h.z", "*"]
    write({folder + name: "text" for folder in folders for name in ("f.x", "g.y", "h.z")} | {"s/kept": "text"})
    write({folder + ".gitignore": "\n".join([*rng.sample(patterns, 3), "!kept"]) for folder in folders})
    ours = sorted(names("s"))
    git("init", "-q")
    assert ours == sorted(name for name in git("ls-files", "-o", "--exclude-standard") if ".gitignore" not in name)


@pytest.mark.parametrize("repository", [False, pytest.param(True, marks=needs_git)])
def test_an_ignore_file_brings_back_one_kind_of_file_and_may_be_in_any_encoding(repository):
    write({name: "text" for name in ("a/x.txt", "a/x.py", "a/b/y.txt", "a/b/y.py", "z.txt")})
    write({".gitignore": "# 生成されたファイル\na/**\n!a/**/\n!a/**/*.py\n".encode("shift_jis")})
    if repository:
        git("init", "-q")
    assert names(".") == ["a/b/y.py", "a/x.py", "z.txt"]


@needs_git
def test_a_repository_keeps_its_tracked_files_and_follows_the_global_ignore_file(tmp_path):
    write({name: "text" for name in ("p/kept.log", "p/run.log", "p/a.bak", "p/café.txt", "p/gone.txt")})
    write({".gitignore": "*.log", tmp_path / "config/git/ignore": "*.bak"})
    git("init", "-q"), git("add", "-f", "p/kept.log", "p/gone.txt"), os.remove("p/gone.txt")
    assert names("p") == ["p/café.txt", "p/kept.log"]
    assert gather(Selection(["p"])).skipped == {"ignored": 2}


@needs_git
def test_each_repository_in_a_folder_has_its_own_rules(monkeypatch):
    write({f"p/{folder}a.{end}": "text" for folder in ("", "inner/", "build/") for end in ("log", "txt")})
    write({"p/.gitignore": "*.log\nbuild/", "p/inner/.gitignore": "*.txt"})
    git("init", "-q", "p"), git("init", "-q", "p/inner")
    monkeypatch.setenv("GIT_DIR", os.path.abspath("p/.git"))  # as in a hook
    assert names(".") == names("p") == ["p/a.txt", "p/inner/a.log"]
    assert names("p/build") == ["p/build/a.log", "p/build/a.txt"]


@needs_git
def test_listing_a_repository_runs_no_program_that_its_config_names():
    write({"a.txt": "text"})
    git("init", "-q"), git("add", "a.txt"), git("config", "core.fsmonitor", "touch ran #")
    assert names(".") == ["a.txt"] and not os.path.exists("ran")


def test_without_git_a_repository_follows_its_ignore_files_with_a_warning(monkeypatch, caplog):
    write({".git/HEAD": "x", ".gitignore": "*.log", "a.log": "a", "b.txt": "b"})
    monkeypatch.setenv("PATH", "")
    assert names(".") == ["b.txt"] and "git cannot list" in caplog.text


def test_what_is_named_is_read_though_it_is_ignored_and_only_once():
    write({".git/HEAD": "x", ".gitignore": "build/\n*.log", "build/a.txt": "a", "s/b.log": "b", "s/c.txt": "c"})
    assert names("build", "s/b.log", "s", "./s/c.txt") == ["build/a.txt", "s/b.log", "s/c.txt"]


def test_include_and_exclude_choose_within_folders():
    write({name: "text" for name in ("s/a.py", "s/a.md", "s/gen/b.py", "s/sub/c.py", "d.txt")})
    assert names("s", "d.txt", include=["*.py"], exclude=["gen"]) == ["s/a.py", "s/sub/c.py", "d.txt"]
    assert names("s", exclude=["./s/gen/", "sub/c.py"]) == ["s/a.md", "s/a.py"]
    with pytest.raises(ValueError, match=r"no text in s \(skipped: 4 excluded\)"):
        names("s", include=["*.rs"])


def test_names_are_one_line_of_text_however_the_path_was_spelled(monkeypatch, tmp_path):
    write({"p/cafe\u0301.txt": "a", "p/two\nlines": "b", os.fsdecode(b"p/\xe9"): "c", "elsewhere/x": "x"})
    expected = ["p/café.txt", "p/two\\nlines", "p/\\udce9"]
    assert names("p") == names("./p/") == names(str(tmp_path / "p")) == expected
    monkeypatch.chdir("elsewhere")
    assert names("../p") == expected


def test_pdf_docx_and_html_become_text():
    document = docx.Document()
    document.add_paragraph("The port is 80 & <b>.")
    document.add_table(1, 2).rows[0].cells[1].text = "In a cell."
    document.save("a.docx")
    write({"a.pdf": pdf("The port is 80 & <b>.", "Page two."), "open.pdf": pdf("Not to be edited.", password="")})
    write({"a.html": "<style>p {}</style><script>x()</script><p>The port is <i>80</i> &amp; &lt;b&gt;.</p>"})
    assert read_document("a.pdf") == "The port is 80 & <b>.\n\nPage two."
    assert read_document("a.html").strip() == "The port is 80 & <b>."
    assert read_document("a.docx").split() == ["The", "port", "is", "80", "&", "<b>.", "In", "a", "cell."]
    assert read_document("open.pdf") == "Not to be edited."


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", pdf("", ""), "without any text, as a scan is"),
        ("a.pdf", pdf("Secret.", password="sesame"), "is encrypted"),
        ("a.pdf", pdf("Cut.")[:300], "cannot be read"),
        ("a.docx", b"PK\x03\x04 cut", "cannot be read"),
    ],
    ids=["scanned", "encrypted", "cut pdf", "cut docx"],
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
    for module in ("pypdf", "inscriptis"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=r"sparse-kv\[documents\]"):
        names("p")
    assert read_document("a.html") == "<p>Text.</p>" and "sparse-kv[documents]" in caplog.text


def test_gigabytes_are_refused_unread_and_a_large_binary_is_only_skipped():
    write({"p/dump.sql": "text " * 2000, "p/weights.bin": b"\0", "p/a.txt": "a"})
    for name in ("p/dump.sql", "p/weights.bin"):
        os.truncate(name, 2 * 10**9)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"--exclude. The largest are p/dump.sql \(2,000,000 kB\), p/a.txt"):
            names("p")
        assert names("p", exclude=["*.sql"]) == ["p/a.txt"]
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_docx_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(formats, "MAX_TEXT_BYTES", 1 << 20)
    with zipfile.ZipFile("a.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * (2 << 20))
    with pytest.raises(ValueError, match="over 1 MiB of markup"):
        read_document("a.docx")
