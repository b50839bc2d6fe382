"""Turning bytes into text."""

import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from files import write
from sparse_kv.documents.sources import read_document
from sparse_kv.documents.text import decode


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
        "The build step went well. " * 30 + "\x1b[31mok\x1b(B\x1b[m",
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
        ("cp1252", "Il va à Paris demain matin pour voir ses parents.\n"),
        ("cp1252", "It costs £5 today, and £1,200 a year.\n"),
        ("cp1250", "Każdego wieczoru system kopiuje wszystkie pliki na inną maszynę i sprawdza, czy są całe.\n"),
        ("cp1253", "Κάθε βράδυ το σύστημα αντιγράφει όλα τα αρχεία σε άλλο μηχάνημα.\n"),
        ("cp1254", "Her akşam sistem bütün dosyaları başka bir makineye kopyalar ve doğrular.\n"),  # noqa: RUF001
        ("cp1255", "בכל ערב המערכת מעתיקה את כל הקבצים למחשב אחר.\n"),
        ("cp1256", "كل مساء ينسخ النظام جميع الملفات إلى جهاز آخر.\n"),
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


@pytest.mark.parametrize("text", ["item,price\nTea,£5\nCafé latte,£3.20\n" * 9, "Area: 12 m², 3 m³, ±5 µm"])
def test_too_few_bytes_to_tell_the_encoding_are_windows_1252(text):
    assert decode("a", text.encode("cp1252")) == text


def test_a_page_that_names_latin_1_is_read_as_browsers_read_it():
    text = "<meta charset=iso-8859-1><p>“Café” £5 ½"
    assert decode("a", text.encode("cp1252")) == text
