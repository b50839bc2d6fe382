"""The indexes and disk tiers that release f49ab00 stored still give cache hits, under the flags that made them."""

import json
import shutil

import pytest

from commands import run_command
from release import stored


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
