"""Random call orders, failed allocations, interrupts, forks, threads and long runs."""

import copy
import functools
import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from inspect import CO_GENERATOR

import psutil
import pytest
import torch

import reference
from blocks import Blocks, i32
from models import exact_cache, logits, tokens, twins
from operator_rig import feed, operator, qkv
from reference import close
from saved_files import contents, fixed_twins
from sparse_kv import SparseCache
from sparse_kv.core import memory
from sparse_kv.core.native import cpu
from sparse_kv.core.options import ANCHORS, FORMATS


def strided(rng, x):
    """The same values, with the axes in any order in memory and gaps between them."""
    order = rng.sample(range(x.dim()), x.dim())
    room = x.new_empty(*(x.shape[axis] for axis in order), rng.choice([1, 2]))[..., 0]
    return room.permute(*(order.index(axis) for axis in range(x.dim()))).copy_(x)


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_block_calls_matches_a_plain_model(seed, tmp_path):
    rng, kv_type = random.Random(seed), FORMATS[seed % 5]
    heads, size = rng.randint(1, 3), rng.choice([1, 7, 32, 130])
    shape = {"kv_head_num": heads, "q_head_num": heads * rng.randint(1, 5), "head_dim": rng.choice([1, 24, 64, 100])}
    selector = {"anchor_type": ANCHORS[seed % 7], "token_step": rng.randint(1, 3)}
    blocks = Blocks(blocks=300 // size + 1, layer_num=1, block_len=size, kv_type=kv_type, **shape, **selector)
    cache, k, v = blocks.cache, blocks.keys(0), blocks.keys(0)
    blocks.table = strided(rng, blocks.table[:, torch.randperm(blocks.blocks)])

    def grow(past, count):
        nonlocal k, v
        rows = blocks.keys(count), blocks.keys(count)
        k, v = (
            torch.cat([old[:, :past], reference.stored(new, kv_type)], 1) for old, new in zip((k, v), rows, strict=True)
        )
        return [strided(rng, x) for x in rows]

    for step in range(30):
        length, call = (
            k.shape[1],
            rng.choice(["write", "write", "step", "step", "step", "weigh", "file", "bad", "clear"]),
        )
        past = rng.choice([length, length, rng.randint(0, length)]) % 299
        if call == "write":
            blocks.write(*grow(past, rng.randint(1, 299 - past)), [past])
        elif call == "step":
            q, counts = strided(rng, blocks.query()), rng.choice([(None, None), (0, 0), (1, 1), (3, 0)])
            out, lse = blocks.step(q, *grow(past, 1), i32(past), *counts, step=step)
            visible = reference.only(blocks.selected(), past + 1, q.shape[2])
            assert visible[..., -1].all() and (counts[0] is not None or visible.all())
            for got, want in zip((out, lse), reference.attention(q[0], k[0], v[0], visible), strict=True):
                close(got[0], want, 1e-4)
        elif call == "weigh":
            blocks.weigh(torch.rand(1, length, shape["q_head_num"]))
        elif call == "file":
            blocks.run(cache.dump_kvcache(blocks.table[0], past, tmp_path / "a.skv"))
            blocks.run(cache.load_kvcache(tmp_path / "a.skv"))
            blocks.table, k, v = blocks.table.sort().values, k[:, :past], v[:, :past]
        elif call == "bad":
            table, token = blocks.table.clone(), blocks.keys(1)
            table[0, rng.randint(0, past // size)] = rng.choice([-1, blocks.blocks, 2**31 - 1])
            table, at = rng.choice([(table, past), (blocks.table, -1), (blocks.table, 2**31 - 1), (table[:, :0], 0)])
            results = blocks.query(), torch.empty(1, 1, shape["q_head_num"])
            with pytest.raises(ValueError, match=r"block_table|cache_seqlens|would reach"):
                blocks.run(cache.attn_with_kvcache(blocks.query(), token, token, *results, 0, table, i32(at)))
        else:
            blocks.run(cache.clear_kvcache_all_layers(blocks.table, i32(length)))
            k, v = k[:, :0], v[:, :0]
        assert all(map(torch.equal, blocks.read([k.shape[1]]), (k, v)))


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_cache_calls_matches_the_stock_model(seed, device, tmp_path):
    rng, (model, stock) = random.Random(seed), (each.to(device) for each in fixed_twins())
    live = [(exact_cache(model, block_size=rng.choice([5, 32, 200])), tokens(0, device=device))]
    for _ in range(40):
        cache, ids = live.pop(rng.randrange(len(live)))
        call = rng.choice(["feed", "feed", "feed", "truncate", "copy", "file"])
        if call == "truncate":
            cache.truncate(length := rng.randint(0, ids.shape[1]))
            ids = ids[:, :length]
        elif call == "copy":
            live = [*live[-2:], (copy.deepcopy(cache), ids)]
        elif call == "file" and ids.numel():
            cache.save(tmp_path / "a.skv")
            cache = SparseCache.load(tmp_path / "a.skv", model)
        else:
            ids = torch.cat([ids, new := tokens(rng.choice([1, 1, 2, 70]), device=device)], 1)
            close(logits(model, new, cache), logits(stock, ids)[:, -new.shape[1] :], 1e-3)
        live.append((cache, ids))


def test_a_block_listed_twice_and_a_tensor_that_moved_are_refused():
    blocks = Blocks()
    q, lse = blocks.query(), torch.empty(1, 1, 4)
    with pytest.raises(ValueError, match="block_table has 3 again at entry 2"):
        blocks.run(blocks.cache.attn(q, q.clone(), lse, 0, 0, i32(3, 4, 3)[None], i32(70)))
    task = blocks.cache.attn(q, out := q.clone(), lse, 0, 0, blocks.table, i32(70))
    out.resize_(10**6)
    with pytest.raises(RuntimeError, match="has been resized"):
        blocks.run(task)
    q.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"has no memory|storage of size 0"):
        blocks.attend(q, [70])


def test_what_cannot_fit_in_host_memory_is_refused_before_it_starts(monkeypatch, tmp_path):
    (model, stock), ids = fixed_twins(), tokens(3000)
    logits(model, ids, cache := exact_cache(model))
    cache.save(tmp_path / "a.skv")
    cache.truncate(10)
    monkeypatch.setattr(memory, "MIN_CHECKED", 2**20)
    monkeypatch.setattr(cpu, "available_memory", lambda: 0)
    with pytest.raises(MemoryError, match="storing 2,990 tokens as FP32 needs 1 MiB more host memory, and 0 MiB"):
        logits(model, ids[:, 10:], cache)
    with pytest.raises(MemoryError, match=r"loading .*a\.skv needs 1 MiB"):
        SparseCache.load(tmp_path / "a.skv", model)
    close(logits(model, ids[:, 10:20], cache), logits(stock, ids[:, :20])[:, 10:], 1e-4)


def test_an_allocation_that_fails_says_its_size_and_the_cache_goes_on(monkeypatch):
    attention, rows = operator(), qkv(100)
    expected = feed(attention, rows, 0, 100)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=f"{2**60:,} bytes"):
        patch.setattr(attention._cache.store, "read", lambda *_: torch.empty(2**58))
        feed(attention, rows, 50, 100)
    close(feed(attention, rows, 50, 100), expected[:, 50:])


def test_pinned_memory_that_is_refused_is_named_or_done_without(monkeypatch):
    def empty(*size, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return torch.zeros(*size, **options)

    feed(whole := operator(), rows := qkv(40), 0, 40)
    cache, batch = whole._cache, whole._sequences[0].as_batch()
    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(MemoryError, match="4,000 more bytes of pinned host memory"):
        memory.pinned([10, 100], torch.float32)
    keys, _ = cache.store.read(cache.workers, batch, 0, 0, 40, torch.float32, pin=True)
    assert torch.equal(keys, rows[1][0])


@pytest.mark.gpu
def test_running_out_of_gpu_memory_leaves_the_cache_working():
    attention, rows = operator("cuda", layers=1, max_seq_len=2**20), qkv(400_000, "cuda")
    expected = feed(attention, rows, 0, 100)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**25) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(MemoryError, match=r"Tried to allocate [\d.]+ [MG]iB") as caught:
            feed(attention, rows, 100, 400_000)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    close(feed(attention, rows, 50, 100), expected[:, 50:], 1e-3)


def interrupted(call, moment):
    """Raises KeyboardInterrupt at the given one of the moments when Python looks for signals in our code."""
    moments = itertools.count()

    def watch(frame, event, _):
        ours = frame.f_globals["__name__"].startswith("sparse_kv") and not frame.f_code.co_flags & CO_GENERATOR
        if event in ("call", "c_return") and ours and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("kinds", [None, ["conv", "full_attention"], ["full_attention", "conv"]], ids=str)
@pytest.mark.parametrize(("past", "count"), [(0, 3), (31, 1)])
def test_ctrl_c_at_any_moment_loses_only_the_call(kinds, past, count):
    family, layers = ("lfm2", {"num_hidden_layers": 2, "layer_types": kinds}) if kinds else ("llama", {})
    (model, stock), ids = twins(family, hidden_size=64, **layers), tokens(40)
    expected = logits(stock, ids)
    for moment in itertools.count(0, int(os.environ.get("SPARSE_KV_INTERRUPT_STEP", 9))):
        cache = exact_cache(model)
        if past:
            logits(model, ids[:, :past], cache)
        if not interrupted(functools.partial(logits, model, ids[:, past : past + count], cache), moment):
            break
        seen = cache.get_seq_length()
        assert seen in (past, past + count)
        close(logits(model, ids[:, seen:], cache), expected[:, seen:], 1e-3)
    assert moment > 50


def busy_blocks():
    """A cache with a long queue of work, and what that work gives."""
    blocks = Blocks(layer_num=1)
    blocks.write(blocks.keys(2048), blocks.keys(2048))
    q, out = blocks.query(), blocks.query()
    expected = blocks.attend(q, [2048])[0]
    task = blocks.cache.attn(q, out, torch.empty(1, 1, 4), 0, 0, blocks.table, i32(2048))
    for _ in range(500):
        blocks.pool.submit(task)
    return blocks, task, out, expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_task_can_use_the_cache():
    attention, rows = operator(layers=1, anchor_type="SKETCH", topk=1), qkv(301)
    feed(attention, rows, 0, 300)
    step = feed(attention, rows, 300, 301, "generate").tolist()
    blocks, task, out, expected = busy_blocks()
    for _ in range(3):
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                out.zero_()
                blocks.run(task)
                same = (
                    out.tolist() == expected.tolist() and feed(attention, rows, 300, 301, "generate").tolist() == step
                )
                os._exit(0 if same else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    blocks.pool.sync()
    assert torch.equal(out, expected)


def test_dropping_everything_with_work_queued_finishes_it(tmp_path):
    blocks, task, out, expected = busy_blocks()
    blocks.pool.submit(blocks.cache.dump_kvcache(blocks.table[0], 2048, tmp_path / "a.skv"))
    del blocks, task
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "sparse_kv file":
            thread.join()
    assert torch.equal(out, expected) and contents(tmp_path / "a.skv")[1]["0.0.counts"][0] == 2048


def test_exit_with_work_queued_is_clean_and_finishes_a_save(tmp_path):
    script = (
        "import sys, torch, sparse_kv\n"
        "pool, cache = sparse_kv.CPUInfer(2), sparse_kv.CPUInferKVCache(1, 2, 4, 64, 32)\n"
        "cache.update_cache_total_len(2048)\n"
        "task = cache.attn(torch.ones(1, 1, 4, 64), torch.ones(1, 1, 4, 64), torch.ones(1, 1, 4), 0, 0)\n"
        "dump = cache.dump_kvcache(torch.arange(64, dtype=torch.int32), 2048, sys.argv[1])\n"
        "for each in [task] * 1000 + [dump] + [task] * 5000: pool.submit(each)\n"
    )
    run = subprocess.run([sys.executable, "-c", script, tmp_path / "a.skv"], capture_output=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, b"") and contents(tmp_path / "a.skv")[1]["0.0.counts"][0] == 2048


def test_threads_generate_from_copies_of_one_cache_while_it_is_saved(tmp_path):
    model, prompts = fixed_twins()[0], tokens(20, batch=3).split(1)
    logits(model, tokens(300), cache := SparseCache(model.config, 96, threads_num=2))

    def generate(ids):
        own = copy.deepcopy(cache)
        return torch.cat([logits(model, token, own) for token in ids.split(1, 1)])

    with ThreadPoolExecutor(3) as threads:
        results = threads.map(generate, prompts)
        cache.save(tmp_path / "a.skv")
    cache = SparseCache.load(tmp_path / "a.skv", model)
    for got, ids in zip(results, prompts, strict=True):
        close(got, generate(ids))


def footprint():
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, process.num_threads(), len(process.memory_maps(grouped=False))


def assert_flat(before):
    grown = [now - then for now, then in zip(footprint(), before, strict=True)]
    assert grown[0] < 3e6 and grown[1] <= 0 and grown[2] < 20, grown


def test_100_000_decode_steps_keep_memory_and_threads_flat():
    shape = {"q_heads": 1, "kv_heads": 1, "head_dim": 16}
    attention, rows = operator(layers=1, anchor_type="SKETCH", topk=1, threads_num=1, **shape), qkv(200, **shape)
    feed(attention, rows, 0, 200)
    token = [x[:, :1] for x in rows]
    for step in range(100_000):
        if step == 1000:
            before = footprint()
        attention.apply(0, 1, 200 + step % 100, *token, "generate")
    assert_flat(before)


def test_1000_caches_made_and_dropped_keep_memory_and_threads_flat():
    rows = qkv(40)
    for count in range(1020):
        if count == 20:
            before = footprint()
        attention = operator(layers=1, topk=None, max_batch_size=1)
        feed(attention, rows, 0, 40)
        attention.cpu_infer.submit(attention.local_thread.calc_anchor_all_layers(i32(0, 1)[None], i32(40)))
    assert_flat(before)
