"""Questions from standard input: a line each from a pipe, and at a terminal whatever is pasted together."""

import contextlib
import io
import os
import select
import sys
import termios
import tty
from collections.abc import Iterator

from sparse_kv.cli.output import note
from sparse_kv.documents.text import normalized

PASTE_SECONDS = 0.05  # text that follows a line within this time was not typed


def questions(invitation: str = "Ask a question.") -> Iterator[str]:
    """Yields questions until the input ends. At a terminal, `invitation` and the keys are shown first."""
    if typing := sys.stdin.isatty():
        note(f"{invitation} End a line with \\ to go on. Ctrl-C stops an answer, and Ctrl-D leaves.")
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    while True:
        try:
            text = _typed() if typing else input()
        except EOFError:
            return note("") if typing else None
        if text := text.lstrip("\ufeff").strip():
            yield text


def _typed() -> str:
    shown, text = sys.stdout.isatty(), ""  # input() writes its prompt to standard output, which may be a file
    while True:
        text += input(("  " if text else "> ") if shown else "") + "\n"
        if pasted := _pasted():
            text += pasted
            if shown:  # the line editor had turned the echo off
                print(pasted, end="", flush=True)
            if pasted.endswith("\n"):
                return text
        elif text.endswith("\\\n"):
            text = text[:-2] + "\n"
        else:
            return text


def _pasted() -> str:
    """Takes what is waiting at the terminal, with any last line that has not been ended."""
    try:
        terminal, data = sys.stdin.fileno(), b""
    except io.UnsupportedOperation:
        return ""
    mode = termios.tcgetattr(terminal)
    try:
        tty.setcbreak(terminal, termios.TCSANOW)
        while select.select([terminal], [], [], PASTE_SECONDS)[0] and (more := os.read(terminal, 1 << 16)):
            data += more
    finally:
        termios.tcsetattr(terminal, termios.TCSANOW, mode)
    return normalized(data.decode(sys.stdin.encoding, "surrogateescape").replace("\0", ""))
