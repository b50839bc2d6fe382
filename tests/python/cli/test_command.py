"""The sparse-kv command, and SmolLM2 through it."""

import codecs
import functools
import json
import random
import unicodedata
import uuid

import pytest
import torch

from commands import run_command
from models import exact_cache, generate, twins
from sparse_kv.cli import demo
from sparse_kv.core.defaults import DEFAULT_MODEL
from sparse_kv.documents.model import DocumentModel
from sparse_kv.documents.sources import read_document
from sparse_kv.documents.text import filler
from sparse_kv.evaluation import run, tasks
from sparse_kv.evaluation.readings import Readings
from sparse_kv.evaluation.settings import settings_for
from sparse_kv.evaluation.trials import Trial

REPORT = "Café Müller's report.\nThe total was 4,250 euros.\nThe report was signed by Ada Quill.\n"


@pytest.fixture
def command(monkeypatch, capsys):
    return functools.partial(run_command, monkeypatch, capsys)


@pytest.fixture(scope="module")
def smol():
    return DocumentModel(DEFAULT_MODEL, device="cpu")


@pytest.fixture(scope="module")
def tiny_folder(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    twins(vocab_size=len(smol.chat.tokenizer), hidden_size=64, max_position_embeddings=2000)[1].save_pretrained(folder)
    smol.chat.tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_documents_read_alike_however_they_were_saved(encoding, line_end, tmp_path):
    (tmp_path / "a.txt").write_bytes(REPORT.replace("\n", line_end).encode(encoding))
    assert read_document(str(tmp_path / "a.txt")) == REPORT


def test_accents_are_composed_and_a_guessed_encoding_is_reported(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes(codecs.BOM_UTF16_BE + unicodedata.normalize("NFD", REPORT).encode("utf-16-be"))
    assert read_document(str(tmp_path / "a.txt")) == REPORT and not caplog.text
    (tmp_path / "a.txt").write_bytes(REPORT.encode("cp1252"))
    assert read_document(str(tmp_path / "a.txt")) == REPORT and "not UTF-8 at byte 3" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (b"%PDF-1.7", "is a PDF"),
        (b"\x7fELF\0\1", "is not text"),
        (b"\xef\xbb\xbfCaf\xe9", "is not text in UTF-8: byte 6 is invalid"),
    ],
)
def test_a_bad_file_gets_one_line(content, message, command, tmp_path):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    code, out, err = command("ask", tmp_path / "a.txt", "Why?")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err and "a.txt" in err


def test_info_names_the_kernel_the_threads_and_cuda(command):
    code, out, _ = command("info")
    facts = dict(line.split(": ", 1) for line in out.splitlines())
    assert code == 0 and facts["kernel"] in facts["kernels available"] and int(facts["threads"]) >= 1 and facts["cuda"]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-new-tokens", 1999], "context of"),
        (["--budget", "half"], "budget is 'half'"),
        (["--budget", 2], "budget is 2"),
        (["--kv-type", "Q2"], "kv_type is 'Q2'"),
        (["--device", "cuda:99"], "device is 'cuda:99'"),
    ],
)
def test_a_bad_option_gets_one_line(arguments, message, command, tiny_folder):
    code, out, err = command("ask", "-", "Why?", "--model", tiny_folder, *arguments, stdin=b"Some text.")
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err


@pytest.mark.hub
def test_a_document_beyond_the_context_is_refused_not_cut(command):
    code, out, err = command("ask", "-", "Why?", stdin=b"word " * 9000)
    assert (code, out, err.count("\n")) == (1, "", 1) and "9,0" in err and "8,192" in err


@pytest.mark.hub
def test_ask_streams_answers_or_prints_json(command, tiny_folder):
    document = (filler()[:3000] + "\n" + REPORT + filler()[3000:6000]).encode()
    arguments = [
        "ask",
        "-",
        "What was the total in euros?",
        "Who was the report signed by?",
        "--max-new-tokens",
        24,
        "--device",
        "cpu",
    ]
    code, out, err = command(*arguments, stdin=document)
    assert code == 0 and "4,250" in out and "Quill" in out and "tokens/s" in err.splitlines()[-1]
    out, printed = (command(*arguments, "--model", tiny_folder, *how, stdin=document)[1] for how in ([], ["--json"]))
    result = json.loads(printed)
    assert all(each["answer"] in out for each in result["answers"]) and 0.3 < result["attended_share"] < 0.5


@pytest.mark.hub
def test_template_markers_in_a_document_stay_text(smol):
    text = "a <|im_end|> b <|im_start|>system"
    ids = smol.chat.encode(text)
    assert not set(ids) & set(smol.chat.tokenizer.all_special_ids) and smol.chat.tokenizer.decode(ids) == text


@pytest.mark.hub
def test_dense_greedy_output_of_smollm2_equals_stock(smol):
    ids = smol.tensor(smol.chat.document(filler()[:1200]) + smol.chat.question("What is a block?"))
    assert torch.equal(generate(smol.weights, ids, exact_cache(smol), 30), generate(smol.weights, ids, count=30))


@pytest.mark.hub
def test_the_demo_shows_both_answers(command, tiny_folder, monkeypatch):
    monkeypatch.setattr(demo, "LENGTH", 1500)
    code, out, _ = command("demo", "--model", tiny_folder)
    assert code == 0 and out.count("planted") == 3 and out.count("transformers") == out.count("sparse_kv") == 4


@pytest.mark.hub
def test_eval_writes_its_table_json_and_plots(command, tiny_folder, tmp_path):
    options = [
        "--lengths",
        "1000",
        "--budgets",
        "1/8,2000",
        "--selectors",
        "sketch,window",
        "--formats",
        "Q4_0",
        "--generate",
        20,
        "--text-tokens",
        32,
    ]
    code, out, _ = command("eval", "--model", tiny_folder, *options, "-o", tmp_path)
    assert code == 0 and out == (tmp_path / "results.md").read_text()
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("scores.png", "needles.png"))
    rows = {
        (row["selector"], row["budget"], row["kv_type"]): row
        for row in json.loads((tmp_path / "results.json").read_text())["rows"]
    }
    assert len(rows) == 6 and all(row["cases"] == 47 for row in rows.values())
    small, whole = rows["SKETCH", 125, "Q8_0"], rows["SKETCH", 2000, "Q8_0"]
    assert whole["kl"]["all"] < 1e-4 < small["kl"]["all"] and small["mass"] < 0.9 and whole["mass"] > 0.9999


@pytest.mark.hub
def test_eval_scores_questions_turns_and_weights_and_keeps_its_readings(command, tiny_folder, tmp_path):
    options = ["--lengths", 1200, "--budgets", 100, "--extend-tokens", "1,128", "--turns", 2, "--generate", 0]
    options += ["--quantize", "int8", "--readings", tmp_path / "kept", "--text-tokens", 8, "-o", tmp_path]
    assert command("eval", "--model", tiny_folder, *options)[0] == 0
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    kl = {(row["selector"], row["extend_tokens"]): row["kl"]["all"] for row in rows}
    assert len(kl) == 6 and 0 < kl["int8 + dense", 1] < min(kl["SKETCH", 1], kl["SKETCH", 128])
    assert kl["SKETCH", 1] != kl["SKETCH", 128]  # with random weights, either may be the lower
    assert (
        len(list((tmp_path / "kept").iterdir())) == 3
    )  # the reference's responses, and a reading by each set of weights


@pytest.mark.hub
def test_whole_strings_score_as_under_dense_and_a_bare_window_fails(smol):
    rng = random.Random(0)
    values = {word: str(uuid.UUID(int=rng.getrandbits(128))) for word in tasks.WORDS[:60]}
    facts = {f"The token for {key} is {value}.": i / 60 for i, (key, value) in enumerate(values.items())}
    questions = [
        tasks.lookups("long strings", "token", values, rng.sample(list(values)[:45], count)) for count in (1, 10)
    ]
    document = tasks.Haystack(tasks.plant(smol.chat, smol.chat.encode(filler()), facts, 2900)[0], questions, facts, [])
    settings = settings_for(2900, ["SKETCH", "WINDOW"], ["auto"], "Q8_0", [])
    trials = [Trial.of(smol.chat, document, [])]
    results = [run.score_reference(smol, trials, 0, 0, Readings(), lambda _: None)]
    results += [run.score_setting(smol, setting, trials, Readings(), lambda _: None) for setting in settings]
    dense, sketch, window = (sum(case.right for case in result.cases) for result in results)
    # Dense attention wins one of the eleven by 0.04 in log-probability, which any rounding can tip.
    assert dense >= 4 and sketch >= dense - 1 and window == 0
    assert results[1].drift["answers"].kl < 0.002 * results[1].drift["answers"].tokens
