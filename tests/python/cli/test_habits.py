"""What users of llama.cpp and vLLM type, and what a terminal is shown."""

import functools
import json
import sys

import pytest

from commands import run_command
from release.signatures import commands
from saved_files import save_byte_models
from sparse_kv.documents.answering import Document

WITH_A_MODEL = {"ask": ["a.txt", "Why?"], "index": ["a.txt"], "serve": [], "demo": [], "eval": [], "info": []}
CONTROLS = "\x1b]0;title\x07\x9b2J\rcafé\tend"


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("Text.")
    return functools.partial(run_command, monkeypatch, capsys)


@pytest.fixture
def lora(tmp_path):
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "maker/base"}))


@pytest.mark.parametrize("name", commands())
def test_h_gives_the_help_in_which_a_switch_has_no_type(name, command):
    code, out, _ = command(*name.split(), "-h")
    assert code == 0 and "-h, --help" in out and "bool" not in out and out == command(*name.split(), "--help")[1]


@pytest.mark.parametrize("name", WITH_A_MODEL)
@pytest.mark.parametrize("flag", ["--ctx-size", "-c", "--max-model-len"])
def test_other_programs_names_for_the_context_are_told_ours(name, flag, command):
    code, _, err = command(name, *WITH_A_MODEL[name], flag, 8192)
    assert (code, err.count("\n")) == (1, 1) and "use --context 8192" in err


@pytest.mark.parametrize(
    "arguments",
    [[name, *rest, "-m"] for name, rest in WITH_A_MODEL.items() if name != "serve"] + [["demo"], ["eval"], ["info"]],
    ids=" ".join,
)
def test_a_lora_as_the_model_is_told_how_to_merge_it(arguments, command, lora):
    code, _, err = command(*arguments, "lora")
    assert code == 1 and "adapter for maker/base" in err and "from_pretrained('lora').merge_and_unload()" in err


@pytest.mark.parametrize("arguments", [["lora"], ["-m", "lora"]])
def test_serve_takes_its_model_either_way(arguments, command, lora, monkeypatch):
    monkeypatch.setattr("sparse_kv.cli.serve.logger.setLevel", lambda _: None)  # which would outlast the test
    code, _, err = command("serve", *arguments, "--port", 0)
    assert code == 1 and "lora is a LoRA" in err


def test_a_model_given_twice_is_refused(command):
    code, _, err = command("serve", "one", "--model", "two")
    assert code == 1 and "given twice, as one and as --model two" in err


@pytest.mark.parametrize(("terminal", "shown"), [(True, "\\x1b]0;title\\x07\\x9b2J\\rcafé\tend"), (False, CONTROLS)])
def test_an_answers_escape_sequences_stay_text_at_a_terminal(terminal, shown, command, monkeypatch, tmp_path):
    def answer(self, question, params, write, history):
        for character in CONTROLS:
            write(character)
        return real(self, question, params, lambda _: None, history)

    save_byte_models(tmp_path, ["llama"], 512)
    real = Document.answer
    monkeypatch.setattr(Document, "answer", answer)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    code, out, _ = command("ask", "a.txt", "Why?", "-m", "llama", "--device", "cpu", "--max-new-tokens", 1)
    assert (code, out) == (0, f"{shown}\n")
