"""The scripts in examples/ run, on a tiny model, and show what they say."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

import engines
import models

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose tokenizer has a token for each byte, so that the examples' English has tokens."""
    path = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(path)
    engines.build("llama").save_pretrained(path)
    return path


@pytest.fixture
def run(folder, monkeypatch, capsys):
    """Runs a script, and returns its globals and what it printed."""

    def run(script):
        monkeypatch.setattr(sys, "argv", [script, "--model", str(folder)])
        return runpy.run_path(str(EXAMPLES / script), run_name="__main__"), capsys.readouterr().out

    return run


def test_many_questions_answers_each_sparsely(run):
    names, printed = run("many_questions.py")
    shares = re.findall(r"\((\d+)% of the tokens attended\)", printed)
    assert len(shares) == len(names["QUESTIONS"]) and all(0 < int(share) < 25 for share in shares)


def test_streaming_prints_the_unmodified_models_text(run, folder):
    names, printed = run("streaming.py")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = models.generate(engines.build("llama"), tokenizer(names["PROMPT"], return_tensors="pt").input_ids, count=32)
    assert printed == f"{tokenizer.decode(ids[0])}\n[length]\n"


def test_saved_prefixes_reads_the_document_only_at_the_first_start(run):
    names, printed = run("saved_prefixes.py")
    first, restart, loaded = map(int, re.findall(r": (\d+) of \d+ tokens cached", printed))
    assert first == 0 and restart >= loaded == len(names["DOCUMENT"])


def test_custom_policy_chooses_two_blocks_at_each_step_and_layer(run):
    names, printed = run("custom_policy.py")
    calls = 15 * models.SIZES["num_hidden_layers"]  # the first of the 16 tokens comes from the prefill
    assert f"chose {2 * calls} of {len(names['PROMPT']) // 256 * calls} blocks" in printed
