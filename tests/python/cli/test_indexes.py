"""Asking several files, and indexes that keep up with them."""

import functools
import inspect
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from commands import run_command
from models import generate, logits, tokens
from saved_files import byte_tokenizer, save_byte_models
from sparse_kv import SparseCache
from sparse_kv.documents import indexer
from sparse_kv.documents.answering import Document
from sparse_kv.documents.index import Index

FAMILIES = ["llama", "gemma3_text", "lfm2", "qwen3_5_text"]
EXACT = ["--device", "cpu", "--kv-type", "FP32"]
SHORT = ["--device", "cpu", "--max-new-tokens", 4, "--json"]
SIZES = {"a.py": 300, "b.py": 350, "c.py": 400, "d.py": 250}


def text(length, seed):
    return "".join(random.Random(seed).choices("abcdefgh", k=length))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_byte_models(folder, FAMILIES, 4096)
    return folder


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    os.mkdir("src")
    for name, size in SIZES.items():
        Path("src", name).write_text(text(size, name))
    return functools.partial(run_command, monkeypatch, capsys)


@pytest.fixture
def index(command, models):
    def run(*arguments, family="llama"):
        """Returns the tokens that went through the model, but for the trial passes of start-up."""
        counts = []

        def count(module, inputs):
            if isinstance(module, torch.nn.Embedding) and all(x.function != "run_trial" for x in inspect.stack(0)):
                counts.append(inputs[0].numel())

        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            code, _, err = command("index", *EXACT, "--model", models / family, *arguments)
        assert code == 0 and f"; {sum(counts):,} of them were read" in err, err
        return sum(counts)

    return run


def prompt_of(path):
    return byte_tokenizer().decode(load_file(path)["token_ids"][0])


def order_in(path):
    return "".join(re.findall(r"File: src/(\w)", prompt_of(path)))


def check_against_stock(path, folder):
    ours, stock = (AutoModelForCausalLM.from_pretrained(folder, attn_implementation=x) for x in ("sparse_kv", "eager"))
    cache, more = SparseCache.load(path, ours, budget=None), tokens(5)
    expected = logits(stock, torch.cat([cache.token_ids, more], 1))[:, -5:]
    torch.testing.assert_close(logits(ours, more, cache), expected, atol=2e-4, rtol=0)


def test_several_files_are_read_under_their_names_and_answered_as_by_the_stock_model(command, models):
    options = ["--model", models / "llama", "--kv-type", "FP32", "--budget", "dense", *SHORT]
    options += ["--system", "Be <end> brief.", "--instruction", ""]
    Path("q.txt").write_bytes(b"Two\r\nlines?\r\n")
    code, out, _ = command("ask", "src/b.py", "src/a.py", "Port?", "-q", "src", "--question-file", "q.txt", *options)
    result, tokenizer = json.loads(out), byte_tokenizer()
    files = f"File: src/b.py\n\n{text(350, 'b.py')}\n\nFile: src/a.py\n\n{text(300, 'a.py')}"
    pieces = ["<turn>system\nBe <", f"end> brief.<end><turn>user\n{files}"]
    document = [token for piece in pieces for token in tokenizer.encode(piece)]
    assert code == 0 and result["document_tokens"] == result["read_tokens"] == len(document)
    stock = AutoModelForCausalLM.from_pretrained(models / "llama")
    for question, got in zip(["Port?", "src", "Two\nlines?"], result["answers"], strict=True):
        ids = document + tokenizer.encode(f"\n\n{question}<end><turn>assistant\n<think>")
        reply = generate(stock, torch.tensor([ids]), count=4)[0, len(ids) :]
        assert got["answer"] == tokenizer.decode(reply, skip_special_tokens=True).strip()


def test_sampling_follows_its_options(command, models):
    def answer(*options):
        out = command("ask", "src/a.py", "Why?", "--model", models / "llama", *SHORT, "--max-new-tokens", 20, *options)[
            1
        ]
        return json.loads(out)["answers"][0]["answer"]

    greedy, hot = answer(), ["--temperature", 5]
    assert answer(*hot, "--seed", 1) == answer(*hot, "--seed", 1) not in (answer(*hot, "--seed", 2), greedy)
    assert answer(*hot, "--top-k", 1) == answer(*hot, "--top-p", 1e-6) == answer(*hot, "--min-p", 1) == greedy
    assert answer("--repetition-penalty", 0.01) != greedy


@pytest.mark.parametrize("family", FAMILIES)
def test_indexing_again_reads_only_from_the_first_change(family, index, models):
    again = functools.partial(index, "src", family=family)
    whole = again()
    assert whole == Index.of("src.skv").tokens and order_in("src.skv") == "abcd"
    written = os.stat("src.skv").st_mtime_ns
    assert again() == 0 and os.stat("src.skv").st_mtime_ns == written

    Path("src/b.py").write_text(text(350, "edited"))
    assert 1000 < again() < whole - 300 and order_in("src.skv") == "acdb"
    check_against_stock("src.skv", models / family)
    Path("src/b.py").write_text(text(350, "edited again"))
    assert 350 <= again() < 380 and order_in("src.skv") == "acdb"
    check_against_stock("src.skv", models / family)

    Path("src/0.py").write_text(text(100, "new"))
    assert again() < 130 and order_in("src.skv") == "acdb0"
    os.unlink("src/0.py"), os.unlink("src/b.py")
    assert again() == 0 and order_in("src.skv") == "acd"
    check_against_stock("src.skv", models / family)
    assert sorted(os.listdir()) == ["src", "src.skv"]


def test_other_weights_or_settings_read_everything_again(index):
    whole = index("src")
    assert index("src", family="gemma3_text") == whole
    assert index("src", "--kv-type", "Q4_0", family="gemma3_text") == whole
    assert index("src", "--kv-type", "Q4_0", "--quantize", "int8", family="gemma3_text") == whole


def test_an_index_keeps_its_model_and_settings_until_a_flag_changes_them(command, models):
    def state(*arguments):
        code, _, err = command("index", *arguments, "--device", "cpu")
        assert code == 0, err
        made = Index.of("p.skv")
        return made.settings | {name: getattr(made, name) for name in ("model", "kv_type", "v_type", "quantization")}

    flags = ["--quantize", "int8", "--kv-type", "FP16", "--dtype", "float32", "--prefill", "sketch"]
    flags += ["--context", 8192, "--yarn-orig-ctx", 2048, "--system", "Be brief.", "--exclude", "[bc].py"]
    first = state("src", "-o", "p.skv", "-m", models / "llama", *flags)
    Path("src/a.py").write_text("edited")
    assert state("src", "-o", "p.skv") == first and first["quantization"] == "int8"
    assert order_in("p.skv") == "da" and prompt_of("p.skv").endswith("edited") and "Be brief." in prompt_of("p.skv")

    flags = ["--quantize", "none", "--kv-type", "Q8_0", "--context", 2048, "--system", "", "--exclude", ""]
    changes = {"quantize": None, "quantization": None, "kv_type": "Q8_0", "v_type": "Q8_0", "context": None}
    del first["yarn_orig_ctx"]
    changes |= {"system": "", "model": str(models / "lfm2")}
    assert state("p.skv", "-m", models / "lfm2", *flags) == first | changes and order_in("p.skv") == "dabc"


def test_an_index_is_brought_up_to_date_from_any_folder(index, command, models, monkeypatch, tmp_path):
    def update(path):
        code, _, err = command("index", path, "--device", "cpu")
        assert code == 0, err
        return int(re.search(r"; (\d+) of them", err)[1]), err

    Path("notes.txt").write_text("notes")
    index("src", "notes.txt", "-o", "p.skv", "--exclude", "*.log")
    Path("src/e.py").write_text("new"), Path("src/run.log").write_text("excluded"), os.unlink("notes.txt")
    os.mkdir("other"), monkeypatch.chdir("other")
    assert "Run sparse-kv index ../p.skv" in Index.of("../p.skv").staleness()
    read, said = update("../p.skv")
    assert read < 30 and f"no longer a part of ../p.skv: {tmp_path / 'notes.txt'}" in said and os.listdir() == []
    assert order_in("../p.skv") == "abcde" and Index.of("../p.skv").staleness() is None
    check_against_stock("../p.skv", models / "llama")

    os.mkdir("src"), Path("src/a.py").write_text("another project's"), shutil.copy("../p.skv", "p.skv")
    assert update("p.skv")[0] == 0 and order_in("p.skv") == "abcde"


def test_an_index_that_cannot_be_updated_says_why_and_stays(index, command, models):
    index("src/a.py", "-o", "gone.skv"), os.unlink("src/a.py")
    assert command("index", "-", "-o", "piped.skv", "-m", models / "llama", *EXACT, stdin=b"Text.")[0] == 0
    shutil.copy(Path(__file__).parents[2] / "data/release/index.skv", "first.skv")
    Path("cut.skv").write_bytes(Path("gone.skv").read_bytes()[:-100])
    for (name, *more), message in [
        (["gone.skv"], "all that gone.skv was made from is gone"),
        (["piped.skv"], "standard input, which cannot be read again"),
        (["first.skv"], "does not record what it was made from; name the documents: sparse-kv index PATH... -o first"),
        (["cut.skv"], "is cut short"),
        (["gone.skv", "-o", "b.skv"], "updated in place"),
    ]:
        before = Path(name).read_bytes()
        code, _, err = command("index", name, *more)
        assert (code, err.count("\n")) == (1, 1) and message in err and Path(name).read_bytes() == before


def test_an_unfinished_index_is_finished_by_its_name(index, command):
    index("src/a.py", "-o", "a.skv"), os.rename("a.skv", "a.skv.partial")
    code, _, err = command("index", "a.skv", "--device", "cpu")
    assert code == 0 and "; 0 of them" in err and sorted(os.listdir()) == ["a.skv", "src"]


def test_a_page_that_was_only_touched_is_not_out_of_date(index):
    Path("a.html").write_text("<p>Text.</p>")
    index("a.html"), os.utime("a.html", (0, 0))
    assert Index.of("a.skv").staleness() is None


def test_an_index_inside_its_folder_is_not_a_source(index, command):
    assert index(".", "-o", "all.skv") > 0 == index(".", "-o", "all.skv")
    assert "Warning" not in command("ask", "all.skv", "Why?", *SHORT)[2]


def test_a_template_that_writes_the_date_does_not_cost_a_reading_each_day(index, models, tmp_path):
    tokenizer, dated = byte_tokenizer(), shutil.copytree(models / "llama", tmp_path / "dated")
    tokenizer.chat_template = "{{ strftime_now('%f') }}" + tokenizer.chat_template
    tokenizer.save_pretrained(dated)
    assert index("src", "--model", dated) > 0 == index("src", "--model", dated)


def test_ask_names_the_sources_that_have_changed(index, command, monkeypatch):
    def warning(path="src.skv"):
        code, out, err = command("ask", path, "Why?", *SHORT)
        assert code == 0 and json.loads(out)["read_tokens"] == 0
        return "".join(re.findall("out of date: (.*)[.] Run", err))

    index("src", "--exclude", "*.log")
    Path("src/a.py").write_bytes(text(300, "a.py").encode("utf-16") + "\r\n".encode("utf-16-le"))
    Path("src/run.log").write_text("excluded")
    assert warning() == ""
    before = os.stat("src/b.py")
    Path("src/b.py").write_text(text(350, "edited"))
    os.utime("src/b.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.rename("src/c.py", "src/e.py")
    expected = "src/b.py (changed), src/e.py (new), src/c.py (gone)"
    assert warning() == expected
    os.mkdir("moved"), os.rename("src.skv", "moved/src.skv")
    assert warning("moved/src.skv") == expected
    os.rename("src", "moved/src")
    monkeypatch.chdir("moved/src")
    assert warning("../src.skv") == expected


def test_another_documents_index_is_not_lost_without_o(index, command, models):
    Path("conf.py").write_text("port = 1"), Path("conf.h").write_text("int port;")
    index("conf.py")
    code, _, err = command("index", "conf.h", "--model", models / "llama")
    assert code == 1 and "conf.skv is the index of conf.py" in err and "port = 1" in prompt_of("conf.skv")
    index("conf.h", "-o", "conf.skv")
    assert "int port;" in prompt_of("conf.skv")

    released = Path(__file__).parents[2] / "data/release/index.skv"  # it does not name its document
    shutil.copy(released, "conf.skv")
    index("conf.py")
    assert Path("conf.skv.old").read_bytes() == released.read_bytes() and "port = 1" in prompt_of("conf.skv")


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_ctrl_c_keeps_what_was_read_and_the_earlier_index(family, index, command, models, monkeypatch):
    index("src", family=family)
    earlier, read = Path("src.skv").read_bytes(), Document.read
    Path("src/a.py").write_text(text(2000, "longer"))
    with monkeypatch.context() as patch:
        interrupt = lambda _: signal.raise_signal(signal.SIGINT)  # noqa: E731
        patch.setattr(Document, "read", lambda self, ids, _, *rest: read(self, ids, interrupt, *rest))
        assert command("index", "src", *EXACT, "--model", models / family)[0] == 130
    kept = Index.of("src.skv.partial").tokens
    assert kept >= 1024 and Path("src.skv").read_bytes() == earlier
    assert "only a part of its document" in command("ask", "src.skv.partial", "Why?")[2]
    assert index("src", family=family) == Index.of("src.skv").tokens - kept
    assert order_in("src.skv") == "bcda" and not os.path.exists("src.skv.partial")
    check_against_stock("src.skv", models / family)


KILLED = """
import os, signal
from sparse_kv.cli.main import main
from sparse_kv.documents import answering, indexer
indexer.SAVE_SECONDS, indexer.SAVE_SHARE, read = 0, 1e9, answering.Document.read
def read_or_die(self, *arguments):
    return os.kill(os.getpid(), signal.SIGKILL) if len(self.ids) >= 2048 else read(self, *arguments)
answering.Document.read = read_or_die
main()
"""


def test_a_kill_keeps_the_latest_checkpoint(index, command, models):
    Path("src/a.py").write_text(text(2000, "longer"))
    line = [sys.executable, "-c", KILLED, "index", "src", *EXACT, "--model", models / "lfm2"]
    run = subprocess.run(line, capture_output=True, text=True)
    assert run.returncode == -signal.SIGKILL
    assert re.fullmatch(r"3,\d+ tokens to read, in about \d\d:\d\d\. The cache will take \d+ MB\.\n", run.stderr)
    assert "Not finished" in command("ask", "src.skv", "Why?")[2]
    assert index("src", family="lfm2") == Index.of("src.skv").tokens - 2048
    check_against_stock("src.skv", models / "lfm2")


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0"])
def test_saving_on_the_way_changes_no_bit(kv_type, index, monkeypatch):
    index("src", "-o", "once.skv", "--kv-type", kv_type)
    monkeypatch.setattr(indexer, "SAVE_SECONDS", 0)
    index("src", "-o", "paused.skv", "--kv-type", kv_type)
    once, paused = load_file("once.skv"), load_file("paused.skv")
    assert once.keys() == paused.keys() and all(torch.equal(once[name], paused[name]) for name in once)


def test_wrong_uses_get_one_line(index, command, models):
    index("src", "--system", "Be brief.")
    Path("big.txt").write_text("word " * 2_000_000)
    model = ["--model", models / "llama"]
    for arguments, message in [
        (["ask", "big.txt", "Why?", *model], "or give only a part of big.txt"),
        (["index", "src", "big.txt", "-o", "b.skv", *model], "The largest are big.txt (10,000 kB), src/c.py"),
        (["index", "src", "big.txt"], "give the file to write with -o"),
        (["index", "src", "-o", "src/a.py"], "is the document itself"),
        (["ask", "src.skv", "src/a.py", "Why?"], "takes no other files"),
        (["ask", "src.skv", "Why?", "--system", "Other."], "made with another system message"),
        (["ask", "src", "Why?", "--top-p", 0.5], "--top-p needs a --temperature"),
        (["ask", "src/a.py", "Why?", "--include", "*.py"], "choose within folders"),
        (["ask", "-", "--question-file", "-"], "only once"),
    ]:
        code, out, err = command(*arguments)
        assert (code, out, err.count("\n")) == (1, "", 1) and message in err
    assert "src/x.py is taken as a question" in command("ask", "src.skv", "src/x.py", *SHORT)[2]
