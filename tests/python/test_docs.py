"""The manual's examples run."""

import re
from pathlib import Path

import pytest
import torch

import reference


def examples(page):
    return re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL)


EXAMPLES, README = examples("api.md"), examples("../README.md")


@pytest.mark.hub
def test_the_readme_pipeline_answers(capsys):
    exec(README[0], {})
    assert "Paris" in capsys.readouterr().out


def test_the_readme_operator_attends():
    exec(README[1], names := {})
    assert names["out"].shape == (1, 4, 1, 64) and names["out"].isfinite().all()


@pytest.mark.hub
def test_the_prepare_example_answers():
    exec(EXAMPLES[0], names := {})
    assert "Paris" in names["AutoTokenizer"].from_pretrained(names["name"]).decode(names["ids"][0])


@pytest.mark.hub
def test_the_cache_example_generates_and_rewinds():
    exec(EXAMPLES[1], names := {})
    assert (names["ids"].shape[1], names["cache"].get_seq_length()) == (9, 5)


def test_the_operator_example_attends():
    exec(EXAMPLES[2], names := {})
    assert (names["prompt"].shape, names["token"].shape) == ((1, 4, 1000, 64), (1, 4, 1, 64))


def test_the_block_example_stores_one_token():
    exec(EXAMPLES[3], names := {})
    assert names["lengths"].item() == 1
    assert (names["out"][:, :, ::4] - names["v"]).abs().max() < 0.02


@pytest.mark.hub
def test_the_saving_examples_continue_and_open_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples("format.md")), names := {})
    assert torch.equal(names["loaded"].token_ids, names["prompt"]) and names["loaded"].get_seq_length() == 9
    assert (names["storage"]["layers"], names["blocks"].shape) == (30, (1, 3 * 128 * 2 * 68))


def test_the_migration_examples_attend_what_they_say():
    exec("\n".join(examples("migrating.md")), names := {})
    q, k, v = (names[name][0] for name in "qkv")
    assert [len(head) for head in names["attention"]._cache.store.native.selected()] == [128 + 512 + 209] * 2
    visible = (torch.arange(2001) // 128 % 2 == 0) | (torch.arange(2001) >= 1920)
    reference.close(names["half"][0, :, 0], reference.attention(q[2000:], k, v, visible[None])[0][0], 1e-3)
