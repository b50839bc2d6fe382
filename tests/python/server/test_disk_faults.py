"""Whatever happens to the cache's folder, answers equal a cold run's."""

import errno
import os
import signal

import pytest

from server.rig import PATIENCE, command, model_folder, prose, running
from server.shapes import CHAT, ask, body

SAVED, LOST = prose(700, seed=2), prose(700, seed=3)
KILL_IN_THE_SECOND_SAVE = """
import itertools, os, signal, stat
saves = itertools.count()
os.fsync = lambda file: stat.S_ISREG(os.fstat(file).st_mode) and next(saves) and os.kill(os.getpid(), signal.SIGKILL)
"""


def answers(folder=None, **fields):
    """A server's whole life, in which it answers both prompts. Returns the texts, and which were cached."""
    with running(cache_dir=folder, **fields) as server:
        given = [ask(server, CHAT, text, 8) for text in (SAVED, LOST)]
    return [answer.text for answer in given], [answer.cached > 700 for answer in given]


@pytest.fixture(scope="module")
def cold():
    return answers()[0]


def test_a_kill_during_a_save_loses_only_that_prompt(tmp_path, cold):
    arguments = ["--model", model_folder(), "--cache-dir", tmp_path]
    with command(*arguments, prelude=KILL_IN_THE_SECOND_SAVE) as server:
        ask(server, CHAT, SAVED, 8)
        waiting = server.send(CHAT, body(CHAT, LOST, 8))
        assert server.process.wait(PATIENCE) == -signal.SIGKILL
        waiting.close()
    assert answers(tmp_path) == (cold, [True, False])


def test_a_cut_file_is_ignored_with_a_log_line(tmp_path, cold, caplog):
    answers(tmp_path)
    cut = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    os.truncate(cut, cut.stat().st_size // 2)
    texts, cached = answers(tmp_path)
    assert texts == cold and False in cached and "ignored" in caplog.text and cut.name in caplog.text


def test_a_full_disk_costs_only_the_saving(tmp_path, cold, caplog, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert answers(tmp_path) == (cold, [False, False])
    assert "No space left" in caplog.text and not list(tmp_path.iterdir())
    assert answers(tmp_path) == (cold, [False, False])


def test_another_models_files_are_ignored_with_a_log_line(tmp_path, cold, caplog):
    caplog.set_level("INFO", "sparse_kv")
    assert answers(tmp_path, family="qwen2")[0] != cold
    assert answers(tmp_path) == (cold, [False, False]) and "other weights" in caplog.text
    assert answers(tmp_path) == (cold, [True, True])
