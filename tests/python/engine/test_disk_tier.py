"""Prefixes that outlive the process."""

import errno
import logging
import os
import random
import subprocess
import sys
import threading

import pytest

from engines import build, cached_tokens, config_engine, engine, exact_engine, greedy, outputs, prompt, run
from engines import folder as model_folder
from sparse_kv import LLM, SparseCache, SparsePolicy, StreamingLLMPolicy
from sparse_kv.cache.io import tensor_file

TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # of the tiny Llama in FP32


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    for module in ("disk_tier", "engine"):
        monkeypatch.setattr(f"sparse_kv.engine.{module}.SEGMENT_TOKENS", 512)


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.seg"))


def after_restart(folder, *prompts, family="llama", **fields):
    with exact_engine(family, cache_dir=folder, **fields) as llm:
        return [cached_tokens(llm, ids, family) for ids in prompts]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2", "qwen3_5_text"])
def test_a_prompt_and_its_answer_are_not_computed_again_after_a_restart(family, device, tmp_path):
    with exact_engine(family, cache_dir=tmp_path / "new", device=device) as llm:
        turn = prompt(1300) + run(llm, [prompt(1300)], 9)[0]
    options = {"family": family, "device": device, "kvcache_block_size": 512}
    assert after_restart(tmp_path / "new", prompt(1300), **options) == [1299]
    assert after_restart(tmp_path / "new", turn + prompt(4), **options) == [1308]
    checkpoints = [512, 1308] if family in ("lfm2", "qwen3_5_text") else [600, 1309]
    assert after_restart(tmp_path / "new", prompt(1300)[:600] + prompt(4), turn + prompt(5), **options) == checkpoints
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "new", *tmp_path.glob("new/*"))} == {0}


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0"])
def test_a_sparse_answer_after_a_restart_is_the_one_from_memory(kv_type, tmp_path):
    fields, params = {"kv_type": kv_type, "budget": 128}, greedy(6, logprobs=0)
    with engine(cache_dir=tmp_path, **fields) as first, engine(**fields) as steady:
        for llm in (first, steady):
            run(llm, [prompt(1300)], 1)
        wanted = outputs(steady, prompt(1300) + prompt(5), params)
    with engine(cache_dir=tmp_path, **fields) as llm:
        got = outputs(llm, prompt(1300) + prompt(5), params)
    assert [(x.cached_tokens, x.logprobs, x.usage) for x in got] == [(1300, x.logprobs, x.usage) for x in wanted]


def test_a_hybrid_saves_the_checkpoint_of_a_prompt_whose_tokens_the_disk_has(tmp_path):
    after_restart(tmp_path, prompt(900), family="lfm2")
    for wanted in (512, 699):
        with exact_engine("lfm2", cache_dir=tmp_path) as llm:
            assert cached_tokens(llm, prompt(900)[:700], "lfm2", 1) == wanted


def test_a_turn_writes_only_what_is_new(tmp_path):
    ids = prompt(2000)
    after_restart(tmp_path, ids)
    for turn in range(4):
        before, ids = size(tmp_path), ids + prompt(30, turn)
        after_restart(tmp_path, ids, ids)
        assert 0 < size(tmp_path) - before < 2.1 * 128 * TOKEN_BYTES


def test_what_memory_has_evicted_comes_back_from_disk(tmp_path):
    prompts = [prompt(900, seed) for seed in (0, 1, 2, 0, 1)]
    assert after_restart(tmp_path, *prompts, num_kvcache_blocks=5) == [0, 0, 0, 899, 899]


def test_random_prompts_restarts_and_evictions_give_the_stock_answers(tmp_path):
    rng, limit = random.Random(0), 2500 * TOKEN_BYTES
    for _ in range(6):
        prompts = [
            prompt(1200, rng.randrange(3))[: rng.randrange(1200)] + prompt(90, rng.randrange(3)) for _ in range(4)
        ]
        after_restart(tmp_path, *prompts, num_kvcache_blocks=8, cache_dir_gb=limit / 1e9)
        assert 0 < size(tmp_path) <= limit


def test_the_folder_keeps_the_latest_and_as_much_of_a_long_prompt_as_fits(tmp_path, caplog):
    fields = {"cache_dir_gb": 1100 * TOKEN_BYTES / 1e9}
    for seed in (0, 1, 0, 2):
        after_restart(tmp_path, prompt(500, seed), **fields)
    assert after_restart(tmp_path, prompt(500), prompt(500, 2), prompt(500, 1), **fields) == [499, 499, 0]
    assert [after_restart(tmp_path, prompt(2000), **fields) for _ in range(2)] == [[0], [1024]]
    assert "cache_dir_gb holds no more" in caplog.text


def test_a_request_that_is_running_at_exit_is_saved(tmp_path):
    with exact_engine(cache_dir=tmp_path, max_num_batched_tokens=150) as llm:
        llm.add_request(prompt(900))
        llm.step(), llm.step()
    assert after_restart(tmp_path, prompt(900)) == [300]


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_type": "BF16"},
        {"v_type": "BF16"},
        {"dtype": "bfloat16", "kv_type": "FP32"},
        {"budget": 100},
        {"policy": StreamingLLMPolicy()},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_other_settings_do_not_share_files(fields, tmp_path):
    with exact_engine(cache_dir=tmp_path, **fields) as llm:
        run(llm, [prompt(300)])
    assert after_restart(tmp_path, prompt(300)) == [0]
    with exact_engine(cache_dir=tmp_path, **fields) as llm:
        assert outputs(llm, prompt(300), greedy(1))[0].cached_tokens == 299


def test_other_weights_and_other_files_are_left_alone(tmp_path, caplog):
    build("llama", initializer_range=0.1).save_pretrained(tmp_path / "other")
    with LLM(tmp_path / "other", cache_dir=tmp_path, device="cpu") as llm:
        run(llm, [prompt(300)])
    (tmp_path / "notes.seg").write_text("mine")
    before = set(tmp_path.iterdir())
    with caplog.at_level(logging.INFO):
        assert after_restart(tmp_path, prompt(300)) == [0]
    assert before < set(tmp_path.iterdir()) and "other weights or settings" in caplog.text


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("damage", ["cut", "flip", "delete"])
def test_a_bad_file_is_ignored_with_what_continues_it(damage, family, tmp_path, caplog):
    after_restart(tmp_path, prompt(1300), family=family)
    (path,) = [x for x in tmp_path.iterdir() if b'\\"begin\\": 512' in x.read_bytes()]
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink() if damage == "delete" else path.write_bytes(data[: -100 if damage == "cut" else None])
    assert [after_restart(tmp_path, prompt(1300), family=family) for _ in range(2)] == [[512], [1299]]
    assert "is ignored" in caplog.text


def test_a_full_disk_costs_only_the_saving(tmp_path, monkeypatch, caplog):
    def full(path, *_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    with monkeypatch.context() as patch:
        patch.setattr(tensor_file, "write", full)
        assert after_restart(tmp_path, prompt(1300), prompt(1300)) == [0, 1299]
    assert "No space left" in caplog.text and after_restart(tmp_path, prompt(1300)) == [0]


def test_a_slow_disk_holds_up_a_step_only_when_its_blocks_are_needed(tmp_path, monkeypatch):
    released, write = threading.Event(), tensor_file.write
    monkeypatch.setattr(tensor_file, "write", lambda *arguments: released.wait(60) and write(*arguments))
    with exact_engine(cache_dir=tmp_path, num_kvcache_blocks=12) as llm:
        assert [cached_tokens(llm, prompt(500, seed)) for seed in (0, 1)] == [0, 0] and not size(tmp_path)
        threading.Timer(0.3, released.set).start()
        assert cached_tokens(llm, prompt(3000)) == 0
    assert after_restart(tmp_path, prompt(500), prompt(3000)) == [499, 2999]


def test_bad_uses_are_refused_by_name(tmp_path):
    class Tuned(SparsePolicy):
        def __init__(self):
            self.count = 3

    for fields, message in [
        ({"cache_dir_gb": 0}, "cache_dir_gb is 0"),
        ({"policy": Tuned()}, "__repr__"),
        ({"tensor_parallel_size": 2}, "cache_dir"),
    ]:
        with pytest.raises(ValueError, match=message):
            config_engine(cache_dir=tmp_path, **fields)
    after_restart(tmp_path, prompt(300))
    with pytest.raises(OSError, match="File exists"):
        config_engine(cache_dir=(segment := next(tmp_path.iterdir())))
    with pytest.raises(OSError, match="was not saved by a SparseCache"):
        SparseCache.load(segment, build("llama"))


def test_a_request_that_is_running_when_python_exits_is_saved(tmp_path):
    script = (
        f"import sparse_kv; llm = sparse_kv.LLM({model_folder()!r}, device='cpu', cache_dir={str(tmp_path)!r})\n"
        f"llm.add_request({prompt(300)}); llm.step()"
    )
    assert "Error" not in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert after_restart(tmp_path, prompt(300)) == [299]


def test_a_prefix_is_loaded_into_a_cache_that_it_fills(tmp_path):
    after_restart(tmp_path, prompt(760))
    with exact_engine(cache_dir=tmp_path, num_kvcache_blocks=3) as llm:
        assert [cached_tokens(llm, prompt(760)[:end]) for end in (100, 760)] == [99, 759]
