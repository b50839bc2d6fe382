"""What the command feels like: its start, its progress, and typing at a terminal."""

import io
import itertools
import os
import pty
import select
import subprocess
import sys

import pytest

import sparse_kv
from sparse_kv.cli import progress, terminal

CODE = "def f():\n\tx = 1\n    return x\nWhat does f return?"
LISTEN = (
    "import sys; from sparse_kv.cli.terminal import questions\nfor x in questions(): print(ascii(x), file=sys.stderr)"
)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--help"], "serve"),
        (["ask", "--help"], "--question"),
        (["--version"], f"sparse-kv {sparse_kv.__version__}"),
        (["ask", "missing.txt", "Why?"], "missing.txt: No such file"),
        (["index", "missing.txt", "-o", "a.skv"], "missing.txt: No such file"),
        (["eval", "--text", "missing.txt"], "missing.txt: No such file"),
        (["serve", "--load", "missing.skv"], "missing.skv: No such file"),
    ],
)
def test_help_and_a_missing_file_do_not_wait_for_torch(arguments, said):
    line = [sys.executable, "-X", "importtime", "-m", "sparse_kv", *arguments]
    run = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"NO_COLOR": "1"})
    imported = {each.rpartition("|")[2].strip() for each in run.stderr.splitlines()}
    assert said in run.stdout + run.stderr and "typer" in imported and not imported & {"torch", "transformers", "numpy"}


def test_inside_the_command_a_users_module_gets_the_public_names(tmp_path):
    (tmp_path / "sparse-kv").write_text(
        "import sys, sparse_kv\nassert 'torch' not in sys.modules\nfrom sparse_kv import *\nprint(LLM.__name__)"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "sparse-kv"], text=True) == "LLM\n"


def test_piped_progress_is_plain_lines_that_allow_for_the_growing_cost(monkeypatch, capsys):
    clock = itertools.accumulate([0, 5, 15, 25, 35])
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", lambda: next(clock))
        with progress.progress_bar("Reading", 4000, work=lambda tokens: tokens**2) as advance:
            for _ in range(4):
                advance(1000)
    assert capsys.readouterr().err.splitlines() == [
        "Reading: 2,000 of 4,000 tokens, about 01:00 left",
        "Reading: 3,000 of 4,000 tokens, about 00:35 left",
        "Reading: 4,000 of 4,000 tokens",
    ]


@pytest.mark.parametrize("line_editor", [True, False])
def test_a_paste_at_a_terminal_is_one_question(line_editor, tmp_path):
    def prompt():
        seen = b""
        while line_editor and not seen.endswith(b"> "):
            assert select.select([ours], [], [], 60)[0]
            seen += os.read(ours, 1000)

    (tmp_path / "sparse-kv").write_text(LISTEN)
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs if line_editor else subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "sparse-kv"], text=True, **streams) as process:
        try:
            assert "Ctrl-D" in process.stderr.readline()
            for keys, question in [(CODE + "\n", CODE), ("Why?\n", "Why?")]:
                prompt()
                os.write(ours, keys.replace("\n", "\r").encode())
                assert process.stderr.readline() == ascii(question) + "\n"
        finally:
            process.kill()
            os.close(ours), os.close(theirs)


def test_a_backslash_at_a_terminal_continues_the_question(monkeypatch):
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO("One\\\ntwo\nThree\n"))
    typed.isatty = lambda: True
    assert list(terminal.questions()) == ["One\ntwo", "Three"]
