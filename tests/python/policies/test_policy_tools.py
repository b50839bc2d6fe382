"""The examples of docs/policies.md, and scoring policies with sparse-kv eval."""

import json
import re
import sys
from pathlib import Path

import pytest
import transformers

from commands import run_command
from models import twins
from sparse_kv import SparseCache
from sparse_kv.core.defaults import DEFAULT_MODEL
from sparse_kv.evaluation import tasks
from sparse_kv.evaluation.settings import load_policy

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/policies.md").read_text(), re.DOTALL)


def test_the_prefill_examples_run_and_attend():
    names = {}
    for example in EXAMPLES[1:]:
        exec(example, names)
    assert isinstance(names["cache"], SparseCache)
    assert names["out"].shape == (1000, 4, 64) and names["out"][0, 0].allclose(names["v"][0, 0])


@pytest.mark.hub
def test_eval_scores_the_example_and_a_prefill_policy_on_a_hybrid_model(monkeypatch, capsys, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    layers = {"num_hidden_layers": 3, "layer_types": ["full_attention", "conv", "full_attention"]}
    twins("lfm2", vocab_size=len(tokenizer), hidden_size=32, head_dim=16, **layers)[1].save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "mine.py").write_text(EXAMPLES[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    make = tasks.make_haystack

    def few_questions(*arguments):
        document = make(*arguments)
        document.questions = list({question.task: question for question in document.questions}.values())
        return document

    monkeypatch.setattr(tasks, "make_haystack", few_questions)
    options = (
        "--lengths 1500 --generate 0 --text-tokens 9 --kv-type FP32 --policy mine:MeanKeyPolicy,full --prefill xattn"
    )
    code, out, _ = run_command(monkeypatch, capsys, "eval", "--model", tmp_path, *options.split())
    rows = {row["selector"]: row for row in json.loads(Path("eval/results.json").read_text())["rows"]}
    assert code == 0 and "prefill density" in out
    assert list(rows) == ["dense", "SKETCH", "mine:MeanKeyPolicy", "full", "XATTN + dense", "XATTN + SKETCH"]
    mine, alone = rows["mine:MeanKeyPolicy"], rows["XATTN + dense"]
    assert mine["budget"] == 6 * 128 + 1508 % 128 and mine["prefill_density"] is None and mine["mass"] < 0.7
    assert abs(rows["full"]["kl"]["all"]) < 1e-6 < mine["kl"]["all"]
    assert (
        alone["prefill_density"] < 1
        and rows["full"]["kl"]["all"] != alone["kl"]["all"] < rows["XATTN + SKETCH"]["kl"]["all"]
    )


@pytest.mark.parametrize("text", ["mine", "no_such_module:Policy", "json:Nothing", "json:JSONDecoder", ".:x"])
def test_a_policy_that_cannot_be_loaded_is_named(text, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ValueError, match=f"policy is '{text}'"):
        load_policy(text)
