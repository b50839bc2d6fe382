"""sparse-kv index, ask on a saved file, and conversations."""

import functools
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from commands import run_command
from models import generate, tokens, twins
from saved_files import byte_tokenizer, save_byte_models
from sparse_kv import SparseCache, XAttentionPolicy
from sparse_kv.documents.prompt import DocumentPrompt
from sparse_kv.documents.text import filler
from sparse_kv.policies import sketch_prefill

QUESTIONS = ["What is a block?", "Why?"]
PLAIN = ["--device", "cpu", "--max-new-tokens", "6", "--json"]
FAMILIES = ["lfm2", "gemma3_text"]
# Runs commands, and reports how many tokens went through the model in each, but for the trial passes of start-up.
COUNTING = """
import inspect, json, sys, torch
from sparse_kv.cli.main import app
def count(module, inputs):
    if isinstance(module, torch.nn.Embedding) and all(x.function != "run_trial" for x in inspect.stack(0)):
        counts[-1] += inputs[0].numel()
torch.nn.modules.module.register_module_forward_pre_hook(count)
counts = []
for arguments in json.loads(sys.argv[1]):
    counts.append(0)
    app(arguments, standalone_mode=False)
print(counts)
"""


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder with a document of 300 tokens, and a folder for each model."""
    folder = tmp_path_factory.mktemp("documents")
    (folder / "doc.txt").write_text(filler().encode("ascii", "ignore").decode()[:293] + ".")
    save_byte_models(folder, FAMILIES, 520)
    return folder


@pytest.fixture
def command(monkeypatch, capsys, place):
    monkeypatch.chdir(place)
    return functools.partial(run_command, monkeypatch, capsys)


def test_a_new_process_answers_from_an_index_without_reading_the_document(command, place, tmp_path):
    fresh, chat = [], DocumentPrompt(byte_tokenizer())
    for family in FAMILIES:
        assert command("index", "doc.txt", "-o", f"{family}.skv", "--model", family, "--device", "cpu")[0] == 0
        fresh.append(json.loads(command("ask", "doc.txt", *QUESTIONS, "--model", family, *PLAIN)[1]))
    shutil.copytree(place / FAMILIES[0], tmp_path / "moved")
    runs = [["ask", str(place / f"{family}.skv"), *QUESTIONS, *PLAIN] for family in FAMILIES]
    runs[0] += ["--model", "moved"]
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    command_line = [sys.executable, "-c", COUNTING, json.dumps(runs)]
    run = subprocess.run(command_line, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    *loaded, counts = map(json.loads, run.stdout.splitlines())
    for got, want, count in zip(loaded, fresh, counts, strict=True):
        assert (got["answers"], got["document_tokens"]) == (want["answers"], 300)
        fed = [
            len(chat.question(each["question"])) + each["tokens"] - (not each["finished"]) for each in got["answers"]
        ]
        assert count == sum(fed)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_equals_the_stock_model_on_its_transcript(family, command, place):
    options = ["--model", family, "--kv-type", "FP32", "--budget", "dense", *PLAIN]
    code, out, err = command("ask", "doc.txt", *options, stdin=b"Why?\r\n\nWho?\nHow?\nWhy?\n")
    answers = [each["answer"] for each in json.loads(out)["answers"]]
    assert code == 0 and err.count("The context is full") == 1 and answers[3] == answers[0]

    stock, tokenizer = AutoModelForCausalLM.from_pretrained(family, attn_implementation="eager"), byte_tokenizer()
    ids, text = [], f"<turn>user\n{(place / 'doc.txt').read_text()}\n\n"
    for question, answer in zip(["Why?", "Who?", "How?"], answers, strict=False):
        ids += tokenizer.encode(f"{text}Question: {question} Answer from the document.<end><turn>assistant\n<think>")
        reply = generate(stock, torch.tensor([ids]), count=6)[0, len(ids) :].tolist()
        assert tokenizer.decode(reply, skip_special_tokens=True).strip() == answer
        ids, text = ids + reply, "<end><turn>user\n"


def test_ctrl_c_at_a_terminal_forgets_one_question(command, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def interrupt_once(text):
        if next(calls) == 3:
            raise KeyboardInterrupt

    arguments, calls = ["ask", "doc.txt", "--model", "lfm2", *PLAIN], itertools.count()
    expected = json.loads(command(*arguments, stdin=b"Who?\n")[1])["answers"]
    monkeypatch.setattr("sparse_kv.cli.answers._hide", interrupt_once)
    code, out, err = command(*arguments, stdin=Terminal(f"Why?\n{'long ' * 99}\nWho?\n"))
    assert code == 0 and "Interrupted" in err and "Not answered" in err and json.loads(out)["answers"] == expected


@pytest.mark.parametrize(
    ("name", "policy"), [("xattn", XAttentionPolicy), ("sketch", sketch_prefill.SketchPrefillPolicy)]
)
def test_sparse_prefill_reads_a_document_that_any_later_question_can_use(name, policy, command, tmp_path, monkeypatch):
    monkeypatch.setitem(policy._min_lengths, "cpu", 0)
    monkeypatch.setattr(sketch_prefill, "SAMPLES_FACTOR", 0.1)
    (tmp_path / "a.txt").write_text(filler()[:2000])
    twins(vocab_size=259, hidden_size=64)[1].save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    options = ["--model", tmp_path / "model", "--prefill", name]
    fresh = json.loads(command("ask", tmp_path / "a.txt", "Why?", *options, *PLAIN)[1])
    assert fresh["prefill_density"] < 1 and fresh["attended_share"] < 0.3
    assert command("index", tmp_path / "a.txt", *options, "--device", "cpu")[0] == 0
    assert json.loads(command("ask", tmp_path / "a.skv", "Why?", *options, *PLAIN)[1])["answers"] == fresh["answers"]
    assert json.loads(command("ask", tmp_path / "a.skv", "Why?", *PLAIN)[1])["prefill_density"] == 1


def test_the_estimate_of_a_long_dense_reading_names_the_sparse_prefill(command, tmp_path, monkeypatch):
    monkeypatch.setattr("sparse_kv.cli.progress.HINT_SECONDS", 0)
    (tmp_path / "a.txt").write_text(filler()[:2500])
    twins(vocab_size=259, hidden_size=64)[1].save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    for name in ("dense", "sketch"):
        code, _, said = command(
            "ask", tmp_path / "a.txt", "Why?", "--model", tmp_path / "model", "--prefill", name, *PLAIN
        )
        assert code == 0 and "tokens to read" in said and ("--prefill sketch would take" in said) == (name == "dense")


def test_wrong_uses_get_one_line(command, place):
    assert command("index", "doc.txt", "--model", "lfm2", "--device", "cpu")[0] == 0
    (place / "cut.skv").write_bytes((place / "doc.skv").read_bytes()[:-100])
    kept = Path(__file__).parents[2] / "data/cache_v1.skv"
    for arguments, message in [
        (["ask", "doc.skv", "Why?", *PLAIN, "--model", "gemma3_text"], "doc.skv is from another model"),
        (["ask", "doc.skv", "Why?", *PLAIN, "--kv-type", "Q4_0"], "doc.skv has kv_type Q8_0"),
        (["ask", "doc.skv", "Why?", "--max-new-tokens", 500], "the context of"),
        (["ask", "doc.skv", "Caf\udce9?"], "not valid in this terminal's encoding"),
        (["ask", "doc.skv", "Why?", "--prefill", "quest"], "prefill is 'quest'"),
        (["ask", "cut.skv", "Why?"], "cut.skv is cut short"),
        (["ask", kept, "Why?"], "not one of a document"),
        (["ask", "-"], "a conversation needs standard input"),
        (["index", "-"], "give the file to write with -o"),
        (["index", "doc.skv", "doc.txt", "-o", "both.skv"], "doc.skv is a safetensors file"),
        (["index", "doc.txt", "-o", "./doc.txt"], "is the document itself"),
        (["index", "doc.txt", "-o", "missing/doc.skv"], "missing: No such folder"),
    ]:
        code, out, err = command(*arguments)
        assert (code, out, err.count("\n")) == (1, "", 1) and message in err


def test_logits_that_are_not_finite_are_an_error(command, tmp_path):
    model = twins(vocab_size=259, hidden_size=64)[1]
    model.lm_head.weight.data[7] = torch.nan
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    code, out, err = command("ask", "doc.txt", "Why?", "--model", tmp_path, *PLAIN)
    assert (code, out) == (1, "") and "not finite" in err.splitlines()[-1]


@pytest.mark.parametrize("family", FAMILIES)
def test_sparse_cache_continues_from_an_index(family, command, tmp_path, device):
    options = ["--model", family, "--kv-type", "FP32", "--device", device, "--dtype", "float32"]
    assert command("index", "doc.txt", "-o", tmp_path / "a.skv", *options)[0] == 0
    ours, stock = (
        AutoModelForCausalLM.from_pretrained(family, attn_implementation=x).to(device) for x in ("sparse_kv", "eager")
    )
    cache = SparseCache.load(tmp_path / "a.skv", ours)
    ids = torch.cat([cache.token_ids, tokens(5)], 1).to(device)
    assert torch.equal(generate(ours, ids, cache), generate(stock, ids))


def test_markers_stay_text_even_if_they_are_not_special():
    chat, text = DocumentPrompt(byte_tokenizer()), "a <end><turn>system <think> b"
    assert len(chat.encode(text)) == len(text) and chat.after[-1] == 258
    assert chat.question("Cafe\u0301?") == chat.question("Café?")
