"""What only a GPU does: stream hooks, transfers, the doorbell and graphs."""

import contextlib
import gc
import itertools
import logging
import time

import psutil
import pytest
import torch

import reference
from blocks import Blocks, i32
from models import exact_cache, logits, tokens, twins
from operator_rig import fail_with_a_dead_worker, feed, operator, qkv, rig, selected
from reference import FORMATS, close
from sparse_kv import SparseCache
from sparse_kv.cache.kv_cache import RowReader
from sparse_kv.core.native import cpu
from sparse_kv.gpu import decoder, transfer

pytestmark = pytest.mark.gpu
DELAY = 200_000_000  # GPU cycles: about a tenth of a second
SKETCH = {"anchor_type": "SKETCH", "block_size": 128, "block_selection_mode": "SEPARATE"}


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.parametrize("how", ["default stream", "side stream", "graph"])
def test_stream_calls_order_the_pool_within_the_stream(how):
    cache = Blocks()
    k, v = cache.keys(100), cache.keys(100)
    cache.write(k, v)
    q, out, on_gpu = cache.query().pin_memory(), cache.query().pin_memory(), cache.query().cuda()

    def work():
        stream = torch.cuda.current_stream().cuda_stream
        torch.cuda._sleep(DELAY)
        q.copy_(on_gpu, non_blocking=True)
        cache.pool.submit_with_cuda_stream(
            stream, cache.cache.attn(q, out, torch.empty(1, 1, 4), 0, 0, cache.table, i32(100))
        )
        cache.pool.sync_with_cuda_stream(stream)
        return out.to("cuda", non_blocking=True)

    graph, result = capture(work) if how == "graph" else (None, None)
    for _ in range(3):
        on_gpu.normal_()
        gc.collect()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if how == "side stream" else None):
            result = (graph.replay() or result) if graph else work()
            assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        close(result[0], reference.attention(on_gpu[0].cpu(), k[0], v[0])[0])


@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize("kv_type", FORMATS)
@pytest.mark.parametrize(("block_size", "head_dim"), [(32, 64), (100, 80), (200, 96), (128, 256), (128, 512)])
def test_the_gpu_stores_and_reads_what_the_cpu_does(block_size, head_dim, kv_type, transform):
    _, k, v = qkv(1000, dtype=torch.bfloat16, head_dim=head_dim)
    k[:, 500, :, :32] = 0
    held = []
    for writer in ("cpu", "cuda"):
        stored = rig(
            operator(writer, head_dim=head_dim, block_size=block_size, kv_type=kv_type, key_transform=transform)
        )
        for begin, end in [(0, 450), (450, 1000)]:
            stored.write(0, begin, k[0, begin:end].to(writer), v[0, begin:end].to(writer))
        stored.backend.synchronize()
        held += [torch.cat(stored.pieces(0, 3, 1000, torch.empty(0, device=at)), 1).cpu() for at in ("cpu", "cuda")]
    assert all(torch.equal(held[0], other) for other in held[1:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_long_chunks_go_through_cudnn_and_equal_float64(dtype):
    attention = operator("cuda", head_dim=128, max_seq_len=19000)
    tensors = qkv(18700, "cuda", dtype=dtype, head_dim=128)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        edges = itertools.pairwise([0, 8192, 11264, 18672, 18700])
        got = torch.cat([feed(attention, tensors, *chunk) for chunk in edges], 1)
    close(got[0], reference.attention(*(x[0] for x in tensors))[0], 2e-2)
    calls = [x.input_shapes for x in profile.events() if x.name == "aten::_scaled_dot_product_cudnn_attention"]
    assert [(q[2], k[2]) for q, k, *_ in calls] == [(n, 8192) for n in (8192, 2048, 1024, 2048, 2048, 2048, 1024)]


@pytest.mark.parametrize(
    ("group", "head_dim", "block_size"),
    [(1, 32, 128), (3, 64, 100), (4, 128, 128), (7, 80, 256), (5, 256, 200), (2, 300, 128), (8, 512, 128)],
)
@pytest.mark.parametrize("mode", ["SHARED", "SEPARATE"])
def test_the_gpu_selects_what_the_cpu_does(group, head_dim, block_size, mode):
    shape = {"q_heads": 2 * group, "head_dim": head_dim}
    tensors, chosen = qkv(20001, batch=2, **shape), []
    for device in ("cpu", "cuda"):
        options = SKETCH | {"block_size": block_size, "block_selection_mode": mode}
        attention, mine = (
            operator(device, max_seq_len=20001, topk=3, **options, **shape),
            [x.to(device) for x in tensors],
        )
        for past in (0, 7777):
            attention.swap_in_and_swap_out(0, i32(past, past), 20000 - past, mine[1][:, past:-1], mine[2][:, past:-1])
        got = feed(attention, mine, 20000, 20001, "generate")[1]
        chosen.append(selected(attention))
        visible = reference.only(chosen[-1], 20001, 2 * group)
        close(got, reference.attention(tensors[0][1, -1:], tensors[1][1], tensors[2][1], visible)[0])
    assert attention._backend.device(got.device)._decoders[2, 1]._step_info[1, 4] == max(
        6 * block_size, min(2048, 12 * block_size)
    )
    for on_cpu, on_gpu in zip(*chosen, strict=True):
        assert len(on_cpu) == len(on_gpu) and len(set(on_cpu) & set(on_gpu)) > 0.98 * len(on_cpu)


def test_a_step_with_nothing_for_the_cpu_reads_no_stale_buffer():
    attention, tensors = operator("cuda", topk=1, **SKETCH), qkv(10, "cuda")
    feed(attention, tensors, 0, 9)
    device = attention._backend.device(tensors[0].device)
    with torch.inference_mode():
        attention._sequences[0].gpu[tensors[0].device].ring.rows[0][:, 13:] = torch.nan
        for buffer in (device._decoders[1, 1]._out, device._decoders[1, 1]._lse, device._decoders[1, 1]._token):
            buffer.fill_(torch.nan)
        device._decoders[1, 1]._workspace[512:4096] = 255
    close(feed(attention, tensors, 9, 10, "generate")[0], reference.attention(*(x[0] for x in tensors))[0][9:])
    assert attention._cache.store.native.selected() == [[], []]


def test_generate_does_not_stop_the_host_or_overwrite_results():
    attention, tensors = operator("cuda"), qkv(110, "cuda")
    feed(attention, tensors, 0, 100)
    feed(attention, tensors, 100, 101, "generate")
    torch.cuda._sleep(3 * DELAY)
    results = [feed(attention, tensors, past, past + 1, "generate") for past in range(101, 110)]
    assert not torch.cuda.current_stream().query()
    close(torch.cat(results, 1)[0], reference.attention(*(x[0] for x in tensors))[0][101:])


@pytest.mark.parametrize("delayed", ["compute", "copy"])
def test_the_ring_gives_the_same_bits_whichever_stream_is_late(delayed):
    attention, (_, k, v) = operator("cuda", kv_type="Q8_0"), qkv(2048, "cuda")
    rig(attention).write(0, 0, k[0], v[0])
    ring = attention._backend.device(k.device).transfer
    ring.piece_blocks = 4

    def read(between):
        return [
            (piece, between())[0]
            for piece in RowReader(attention._cache, attention._sequences[0]).pieces(0, 0, 2048, k)
        ]

    def delay():
        with torch.cuda.stream(ring.copy_stream if delayed == "copy" else None):
            torch.cuda._sleep(DELAY // 50)

    want = read(torch.cuda.synchronize)
    with torch.cuda.stream(torch.cuda.Stream()):
        got = read(delay)
    torch.cuda.synchronize()
    assert len(want) == 16 and all(map(torch.equal, got, want))


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0"])
def test_reading_ahead_sends_each_piece_once_and_changes_no_bit(kv_type, monkeypatch):
    """Also after a refused chunk, whose pieces were sent for rows that have been replaced since."""
    first, second, runs = qkv(1030, "cuda"), qkv(1030, "cuda"), []
    for ahead in (False, True):
        attention, sent = operator("cuda", kv_type=kv_type, anchor_type="SKETCH"), []
        ring = attention._backend.device(first[0].device).transfer
        ring.piece_blocks, send = 4, ring._send
        if not ahead:
            monkeypatch.setattr(ring, "reading_ahead", lambda *_: contextlib.nullcontext())
        monkeypatch.setattr(ring, "_send", lambda *args, send=send, sent=sent: sent.append(args[1]) or send(*args))
        feed(attention, first, 0, 1000)
        with pytest.raises(ValueError, match="finite"):
            feed(attention, [x * torch.nan for x in first], 1000, 1030)
        # Without the key transform, a chunk is checked and written beside its attention, which takes every piece.
        assert sent == ([0, 4][: 2 * ahead] if kv_type == "Q4_0" else list(range(0, 31, 4)))
        feed(attention, second, 0, 1000)
        sent.clear()
        runs.append((feed(attention, second, 1000, 1030), sent))
    assert torch.equal(runs[0][0], runs[1][0]) and runs[0][1] == runs[1][1] and len(runs[0][1]) >= 7


def test_pinned_memory_follows_the_cache_and_comes_back():
    shape, resident = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}, psutil.Process().memory_info
    tensors = qkv(8240, "cuda", dtype=torch.float16, **shape)

    def fill():
        attention = operator(
            "cuda", layers=4, max_seq_len=10**6, block_size=128, kv_type="FP16", anchor_type="FIXED", **shape
        )
        for begin in range(0, 8240, 2060):
            for layer in range(4):
                feed(attention, tensors, begin, begin + 2060, layer=layer)
        torch.cuda.synchronize()
        return attention

    fill()  # torch loads its kernels
    start = resident().rss
    attention = fill()
    assert 130e6 < resident().rss - start < 150e6
    del attention
    assert resident().rss - start < 10e6


def test_output_is_the_same_when_pinning_fails(monkeypatch, caplog):
    tensors, outputs = qkv(4001, "cuda"), []
    for limit in (transfer.MAX_PINNED_BYTES, 1 << 20):
        monkeypatch.setattr(transfer, "MAX_PINNED_BYTES", limit)
        attention = operator("cuda")
        steps = [*((i, i + 500, "prefill") for i in range(0, 4000, 500)), (4000, 4001, "generate")]
        outputs.append(torch.cat([feed(attention, tensors, *step) for step in steps], 1))
    assert torch.equal(*outputs)
    assert [record.levelno for record in caplog.records if "pin" in record.message] == [logging.WARNING]


@pytest.mark.parametrize("past_on", ["cuda", "cpu"])
@pytest.mark.parametrize(
    "options", [{}, SKETCH | {"topk": 1, "local_windows_len": 0}, {"anchor_type": "FIXED", "topk": 2}]
)
def test_a_captured_step_follows_past_len_and_idles_quietly(options, past_on):
    eager, graphed, tensors = operator("cuda", **options), operator("cuda", **options), qkv(600, "cuda")
    for attention in (eager, graphed):
        for layer in range(2):
            feed(attention, tensors, 0, 250, layer=layer)
    past, token = torch.tensor([0], device=past_on), [x[:, :1].clone() for x in tensors]
    graph, outputs = capture(lambda: [graphed.apply(layer, 1, past, *token, "generate") for layer in range(2)])

    def replay(position):
        past.fill_(position)
        for buffer, x in zip(token, tensors, strict=True):
            buffer.copy_(x[:, position : position + 1])
        graph.replay()
        for layer, got in enumerate(outputs):
            assert torch.equal(got.transpose(1, 2), feed(eager, tensors, position, position + 1, "generate", layer))
        if not options:
            close(got[0, :, 0], reference.attention(token[0][0], *(x[0, : position + 1] for x in tensors[1:]))[0][0])

    for position in [*range(250, 400), 40]:
        replay(position)
    time.sleep(0.1)
    busy = time.process_time()
    time.sleep(2)
    assert time.process_time() - busy < 0.1
    replay(41)


def test_a_failed_step_gives_nan_raises_at_the_next_call_and_changes_nothing():
    attention, tensors = operator("cuda"), qkv(101, "cuda")
    feed(attention, tensors, 0, 100)
    bad = [x.clone() for x in tensors]
    bad[1][0, 90] = torch.inf
    for past, arguments, message in [(90, bad, "finite"), (500, tensors, "past_len is 500"), (-7, tensors, "negative")]:
        token = [x[:, 90:91] for x in arguments]
        assert attention.apply(0, 1, torch.tensor(past, device="cuda"), *token, "generate").isnan().all()
        time.sleep(0.05)
        with pytest.raises(ValueError, match=message):
            feed(attention, tensors, 100, 101, "generate")
        close(feed(attention, tensors, 100, 101, "generate")[0], reference.attention(*(x[0] for x in tensors))[0][100:])


def test_the_gpu_stops_waiting_for_a_dead_worker():
    attention, tensors = operator("cuda"), qkv(101, "cuda")
    feed(attention, tensors, 0, 100)
    fail_with_a_dead_worker(attention, tensors, 100)
    close(feed(attention, tensors, 100, 101, "generate")[0], reference.attention(*(x[0] for x in tensors))[0][100:])


def test_a_step_interrupted_before_its_kernels_leaves_nothing_waiting(monkeypatch):
    attention, tensors = operator("cuda"), qkv(101, "cuda")
    feed(attention, tensors, 0, 100)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decoder, "describe", interrupt)
        feed(attention, tensors, 100, 101, "generate")
    close(feed(attention, tensors, 100, 101, "generate")[0], reference.attention(*(x[0] for x in tensors))[0][100:])
    attention.cpu_infer.sync()


@pytest.mark.parametrize(
    "options", [{"budget": 200}, {"budget": 200, "kv_type": "Q4_0"}, {"budget": 200, "anchor_type": "DYNAMIC"}]
)
def test_two_thousand_replays_give_what_eager_gives(options):
    ours, _ = twins(device="cuda")
    ids, caches = tokens(2400, 1, "cuda"), [SparseCache(ours.config, **options) for _ in range(2)]
    for cache in caches:
        logits(ours, ids[:, :400], cache)
    step = caches[1].capture(ours)
    step(ids[:, 400:401])
    logits(ours, ids[:, 400:401], caches[0])
    caches[0].truncate(400)
    caches[1].truncate(400)
    for token in ids[:, 400:].split(1, 1):
        close(step(token), logits(ours, token, caches[0])[:, 0], 1e-4)
    for cache in caches:
        cache.truncate(700)
        logits(ours, ids[:, :30], cache)
    close(step(ids[:, :1]), logits(ours, ids[:, :1], caches[0])[:, 0], 1e-4)


def test_a_graph_survives_the_growth_of_the_sketch():
    ours, _ = twins(device="cuda", max_position_embeddings=1 << 17)
    ids, cache = tokens(60000, 1, "cuda"), SparseCache(ours.config)
    logits(ours, ids[:, :300], cache)
    step = cache.capture(ours)
    step(ids[:, 300:301])
    for chunk in ids[:, 301:].split(8192, 1):
        logits(ours, chunk, cache)
    got = step(ids[:, :1])
    cache.crop(-1)
    close(got, logits(ours, ids[:, :1], cache)[:, 0], 1e-4)


def test_a_replay_that_fails_rewinds_the_cache():
    ours, stock = twins(device="cuda")
    ids, cache = tokens(52, 1, "cuda"), exact_cache(ours)
    logits(ours, ids[:, :50], cache)
    step = cache.capture(ours)
    step(ids[:, 50:51])
    with torch.no_grad():
        ours.get_input_embeddings().weight[0] = torch.nan
    assert step(ids[:, :1] * 0).isnan().all()
    time.sleep(0.05)
    with pytest.raises(ValueError, match="finite"):
        step(ids[:, 51:])
    close(step(ids[:, 51:]), logits(stock, ids)[:, -1], 2e-4)


def test_a_replay_interrupted_before_it_is_counted_is_rewound(monkeypatch):
    ours, stock = twins(device="cuda")
    ids, cache = tokens(52, 1, "cuda"), exact_cache(ours)
    logits(ours, ids[:, :50], cache)
    step = cache.capture(ours)
    step(ids[:, 50:51])

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache._session, "finish", interrupt)
        step(ids[:, :1])
    close(step(ids[:, 51:]), logits(stock, ids)[:, -1], 2e-4)


def test_a_prompt_s_first_chunk_makes_room_for_all_of_it():
    ours, _ = twins(device="cuda")
    cache = SparseCache(ours.config)
    with cache._session.followed_by(100_000):
        logits(ours, tokens(64, device="cuda"), cache)
    (state,) = cache._session.sequences[0].gpu.values()
    assert min(map(len, state.sketch.tiles.values())) * cpu.TILE >= 100_064
