"""CPUInfer, and how the package loads."""

import gc
import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reference
from blocks import Blocks, i32
from reference import close
from sparse_kv import CPUInfer
from sparse_kv.core import native


def filled(**config):
    cache = Blocks(**config)
    k = cache.keys(2000)
    cache.write(k, k)
    return cache, k


def test_a_task_reads_its_tensors_each_time_it_runs():
    cache = Blocks()
    q, k, out, lengths = cache.query(), cache.keys(1), cache.query(), i32(0)
    task, keys = cache.cache.attn_with_kvcache(q, k, k, out, torch.empty(1, 1, 4), 0, cache.table, lengths), []
    for _ in range(40):
        keys.append(k.normal_()[0].clone())
        cache.run(task)
    close(out[0], reference.attention(q[0], torch.cat(keys), torch.cat(keys))[0])
    for _ in range(500):
        cache.pool.submit(task)
    cache.pool.sync()
    assert lengths.item() == 540


def test_a_queued_task_keeps_its_cache_and_tensors_until_sync():
    cache, k = filled()
    q, out, pool, table = cache.query(), cache.query(), cache.pool, cache.table.clone()
    alive = weakref.ref(table)
    for _ in range(50):
        pool.submit(cache.cache.attn(q.clone(), out, torch.empty(1, 1, 4), 0, 0, table, i32(2000)))
    del cache, table
    gc.collect()
    pool.sync()
    close(out[0], reference.attention(q[0], k[0], k[0])[0])
    assert alive() is None


def test_submit_starts_the_work_without_a_sync_and_the_pool_then_sleeps():
    cache, _ = filled()
    lse = torch.zeros(1, 1, 4)
    cache.pool.submit(cache.cache.attn(cache.query(), cache.query(), lse, 0, 0, cache.table, i32(2000)))
    time.sleep(0.5)
    busy = time.process_time()
    time.sleep(0.5)
    assert lse.all() and time.process_time() - busy < 0.05


def test_sync_raises_a_task_s_error_and_the_pool_goes_on():
    cache, k = filled()
    with pytest.raises(ValueError, match="block_table"):
        cache.attend(cache.query(), [5000])
    with pytest.raises(TypeError, match="task"):
        cache.pool.submit(print)
    q = cache.query()
    close(cache.attend(q, [2000])[0][0], reference.attention(q[0], k[0], k[0])[0])


def test_pools_and_threads_share_a_cache():
    cache, k = filled()

    def attend(q):
        pool, out = CPUInfer(2), torch.empty_like(q)
        for _ in range(20):
            pool.submit(cache.cache.attn(q, out, torch.empty(1, 1, 4), 0, 0, cache.table, i32(2000)))
            pool.sync()
        return out

    queries = [cache.query() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for q, out in zip(queries, threads.map(attend, queries), strict=True):
            close(out[0], reference.attention(q[0], k[0], k[0])[0])


@pytest.mark.parametrize("anchor", ["SKETCH", "QUEST"])
def test_the_thread_count_changes_only_rounding(anchor):
    results = []
    for config in ({"threads": 1}, {"threads": 64}, {"threads": 64, "max_thread_num": 1}):
        torch.manual_seed(0)
        cache, _ = filled(anchor_type=anchor, kv_head_num=1, **config)
        results.append((cache.attend(cache.query(), [2000], 20, 1)[0], cache.selected()))
    for out, chosen in results[1:]:
        close(out, results[0][0], 1e-6)
        assert chosen == results[0][1]


def test_a_pool_has_no_more_threads_than_cores_and_borrows_torch_s():
    assert CPUInfer(10**6).thread_num <= len(os.sched_getaffinity(0))
    assert bool(native.torch_openmp()) == torch.backends.openmp.is_available()
    with pytest.raises(ValueError, match="thread_num"):
        CPUInfer(0)


def test_the_environment_forces_an_instruction_set_or_is_refused():
    script = (
        "import importlib, os; from sparse_kv.core import native; print(native.cpu.active_isa());"
        "os.environ['SPARSE_KV_ISA'] = 'mmx'; importlib.reload(native)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"SPARSE_KV_ISA": "portable"}, capture_output=True, text=True
    )
    assert run.stdout == "portable\n"
    assert "ValueError: SPARSE_KV_ISA is 'mmx'" in run.stderr
