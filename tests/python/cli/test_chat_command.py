"""sparse-kv chat."""

import io

import pytest

import engines
from commands import run_command
from server.rig import ScriptedEngine, model_folder


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(monkeypatch, capsys):
    """Runs the command with a scripted answer, and returns its status, its two outputs and the last prompt."""
    folder = model_folder()
    capsys.readouterr()  # saving the model for the first time prints a bar

    def run(*arguments, stdin, says="Yes.<|im_end|>", model=None):
        started = []

        def start(model):
            started.append(ScriptedEngine(model))
            started[0].script = says
            return started[0]

        monkeypatch.setattr("sparse_kv.llm.Engine", start)
        line = ["chat", model or folder, "--device", "cpu", *arguments]
        return *run_command(monkeypatch, capsys, *line, stdin=stdin), started[0].prompt

    return run


def prompt_of(*texts):
    turns = zip(["system", "user", "assistant", "user"], texts, strict=False)
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"


def test_each_line_is_a_turn_and_reasoning_is_shown_apart(chat):
    code, out, err, prompt = chat(
        "--system", "Be brief.", stdin=b"Why?\n\nWho?\n", says="<think>Hm.</think>Yes.<|im_end|>"
    )
    assert (code, out, err) == (0, "Yes.\n" * 2, "Hm.\n\n" * 2)
    assert prompt == prompt_of("Be brief.", "Why?", "Yes.", "Who?")


def test_a_full_context_forgets_the_turns_and_keeps_the_system_message(chat):
    lines = f"{'#' * 50}\n{'%' * 200}\n{'j' * 50}\n"
    code, out, err, prompt = chat("--system", "S", "--context", 100, "--max-new-tokens", 2, stdin=Terminal(lines))
    assert code == 0 and out.count("\n") == err.count("stopped at --max-new-tokens (2)") == 2
    assert err.count("Not answered") == err.count("The context is full") == 1 and "document" not in err
    assert prompt == prompt_of("S", "j" * 50)


def test_ctrl_c_forgets_one_message(chat, monkeypatch):
    def interrupt_once(text):
        monkeypatch.setattr("sparse_kv.cli.replies.show", print)
        raise KeyboardInterrupt

    monkeypatch.setattr("sparse_kv.cli.replies.show", interrupt_once)
    code, _, err, prompt = chat("--system", "S", stdin=Terminal("Why?\nWho?\n"))
    assert code == 0 and "Interrupted" in err and prompt == prompt_of("S", "Who?")


def test_bad_input_is_refused_in_one_line(chat):
    for said, (code, out, err, _) in {
        "--seed needs a --temperature": chat("--seed", 1, stdin=b"Hi\n"),
        "raise --context": chat("--context", 64, stdin=b"#" * 60),
        "no chat template": chat(model=engines.folder(), stdin=b""),
    }.items():
        assert (code, out, err.count("\n")) == (1, "", 1) and said in err
