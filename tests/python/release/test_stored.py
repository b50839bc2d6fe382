"""The indexes and disk tiers that release f49ab00 stored still give cache hits, under the flags that made them."""

import json
import shutil

import pytest
import torch

from commands import run_command
from engines import greedy, outputs
from release import stored
from sparse_kv import load
from sparse_kv.documents.index import Index


@pytest.fixture
def folder(name, tmp_path):
    """A copy of what a case stored, beside its model and its document."""
    shutil.copytree(stored.FOLDER / name, tmp_path, dirs_exist_ok=True)
    stored.save_checkpoint(name, tmp_path / "model")
    (tmp_path / "document.txt").write_text(stored.DOCUMENT)
    return tmp_path


@pytest.mark.parametrize("name", stored.CASES)
def test_a_server_replies_from_the_index_and_the_disk_tier_as_in_the_release(name, folder):
    with stored.serve(name, folder) as server:
        replies = stored.replies(server)
    assert replies == json.loads((folder / "replies.json").read_text())
    assert (
        replies["index"]["cached"] > len(stored.DOCUMENT) and replies["disk tier"]["cached"] == len(stored.PROMPT) - 1
    )


@pytest.mark.parametrize("name", stored.CASES)
def test_indexing_again_reads_nothing(name, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    code, _, err = run_command(monkeypatch, capsys, *stored.index_arguments(name))
    assert not code and "; 0 of them were read" in err, err


@pytest.mark.parametrize("name", stored.CASES)
def test_an_index_is_updated_from_what_it_records(name, folder, monkeypatch, capsys):
    """Only the model is named, since the folder that the release recorded for it is gone."""
    before = Index.of(path := str(folder / "document.skv"))
    (folder / "document.txt").write_text(stored.DOCUMENT + " More.")
    code, _, err = run_command(monkeypatch, capsys, "index", path, "-m", folder / "model", "--device", "cpu")
    assert not code and "; 6 of them were read" in err, err
    assert Index.of(path).settings == before.settings


@pytest.mark.parametrize("name", ["hybrid", "hybrid_int8"])
def test_what_was_computed_in_float32_serves_the_model_in_its_own_16_bits(name, folder, device):
    """The release took these for float32 on a GPU too. In bfloat16 their float32 decay rates are rounded."""
    flags = {"device": device.type, "dtype": "bfloat16", "quantize": "int8" if "int8" in name else None}
    with load(folder / "model", cache_dir=folder / "cache", **flags) as llm:
        ids = llm.tokenizer.encode(stored.PROMPT)
        assert llm.model.dtype == torch.bfloat16 and outputs(llm, ids, greedy(3))[-1].cached_tokens == len(ids) - 1
        ids = list(llm.load_prefix(folder / "document.skv"))
        assert outputs(llm, [*ids, 5, 6], greedy(3))[-1].cached_tokens == len(ids) > len(stored.DOCUMENT)
