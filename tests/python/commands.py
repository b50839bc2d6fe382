"""Running the sparse-kv command in this process."""

import io
import sys

import pytest

from sparse_kv.cli.main import main


def run_command(monkeypatch, capsys, *arguments, stdin=b""):
    """Its exit status, standard output and standard error."""
    monkeypatch.setattr(sys, "argv", ["sparse-kv", *map(str, arguments)])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)) if isinstance(stdin, bytes) else stdin)
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code, *capsys.readouterr()
