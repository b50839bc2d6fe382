"""The disk tier beside other programs: few descriptors, a small disk, a cleared folder and a second server."""

import contextlib
import resource
import shutil

import pytest

from engines import engine, greedy, outputs, prompt
from sparse_kv.engine import disk_tier


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.seg"))


def cached(llm, ids):
    """Runs a prompt, and returns how much of it came from the disk. It waits for the save."""
    llm.reset_prefix_cache()
    count = outputs(llm, ids, greedy(1))[-1].cached_tokens
    llm._engine._persistence.disk.flush()
    return count


@pytest.fixture(scope="module")
def one_file(tmp_path_factory):
    """The bytes of a prompt of 200 tokens."""
    with engine(cache_dir=(folder := tmp_path_factory.mktemp("one"))) as llm:
        cached(llm, prompt(200))
    return size(folder)


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_file_that_cannot_be_opened_now_is_kept_and_used_later(tmp_path, caplog):
    with engine(cache_dir=tmp_path) as llm:
        cached(llm, prompt(200))
        files = set(tmp_path.iterdir())
        with no_descriptors():
            assert cached(llm, prompt(200)) == 0
        assert "Too many open files" in caplog.text and set(tmp_path.iterdir()) == files
        assert cached(llm, prompt(200)) == 199


def test_a_file_that_cannot_be_read_at_the_start_is_kept_with_what_continues_it(tmp_path, monkeypatch):
    def read_info(path, read=disk_tier.segment.read_info):
        with no_descriptors() if path == str(first) else contextlib.nullcontext():
            return read(path)

    with engine(cache_dir=tmp_path) as llm:
        cached(llm, prompt(200))
        (first,) = tmp_path.iterdir()
        cached(llm, turn := prompt(200) + prompt(200, 1))
    with monkeypatch.context() as patch:
        patch.setattr(disk_tier.segment, "read_info", read_info)
        llm = engine(cache_dir=tmp_path)
    with llm:
        assert cached(llm, turn) == 399


def test_on_a_small_disk_old_prefixes_go_and_a_tenth_stays_free(tmp_path, one_file, monkeypatch, caplog):
    total, others = 10 * one_file, int(5.5 * one_file)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (total, 0, total - others - size(tmp_path)))
    with engine(cache_dir=tmp_path) as llm:
        for seed in range(6):
            cached(llm, prompt(200, seed))
            assert others + size(tmp_path) <= 0.9 * total
        assert [cached(llm, prompt(200, seed)) for seed in (5, 4, 3, 0)] == [199, 199, 199, 0]
        others = total
        assert [cached(llm, prompt(200, 9)) for _ in range(2)] == [0, 0] and "the disk holds no more" in caplog.text
    with engine(cache_dir=tmp_path) as llm:
        assert cached(llm, prompt(200)) == 199


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("removed", [True, False])
def test_saves_go_on_after_the_folder_is_cleared(tmp_path, removed, listed, monkeypatch):
    folder, turn = tmp_path / "cache", prompt(300) + prompt(100)
    with engine(cache_dir=folder) as llm:
        cached(llm, prompt(300))
        shutil.rmtree(folder)
        if not removed:
            folder.mkdir(0o700)
        if not listed:  # as in a large folder
            monkeypatch.setattr(disk_tier, "FILES_PER_CALL", 0.01)
        assert outputs(llm, turn, greedy(1))[-1].cached_tokens == 300
    with engine(cache_dir=folder) as llm:
        assert cached(llm, turn) == 399 and not folder.stat().st_mode & 0o077


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_two_servers_keep_one_limit_and_those_of_one_model_share_prefixes(tmp_path, one_file, family):
    options = {"cache_dir": tmp_path, "cache_dir_gb": 4.5 * one_file / 1e9}
    with engine(**options) as first, engine(family, **options) as second:
        for seed in range(8):
            cached((first, second)[seed % 2], prompt(200, seed))
            assert size(tmp_path) <= 4.5 * one_file
        assert cached(second, prompt(200, 6)) == 199 * (family == "llama")
        assert [cached(first, prompt(200, seed)) for seed in (6, 0)] == [199, 0]
