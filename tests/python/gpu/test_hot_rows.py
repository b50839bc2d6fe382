"""Selection and attention on the GPU, over rows that it keeps hot or has the CPU gather."""

import pytest
import torch

import reference
from operator_rig import fail_with_a_dead_worker, feed, operator, qkv, rig, selected
from reference import close
from sparse_kv.core import native
from sparse_kv.gpu import sizes

pytestmark = pytest.mark.gpu
SKETCH = {"anchor_type": "SKETCH", "block_size": 128, "block_selection_mode": "SEPARATE", "topk": 2}


def fetched(attention):
    attention._backend.synchronize()
    (device,) = attention._backend.devices.values()
    return int(device._decoders[1, 1]._bell.view(torch.int32)[3])


@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize(
    ("kv_type", "v_type", "group", "head_dim"),
    [
        ("Q8_0", "Q8_0", 4, 128),
        ("Q4_0", "Q4_0", 3, 80),
        ("Q8_0", "Q4_0", 7, 72),
        ("Q4_0", "Q8_0", 1, 256),
        ("FP16", "BF16", 2, 144),
        ("BF16", "FP32", 5, 32),
        ("FP32", "FP16", 8, 96),
    ],
)
def test_chosen_rows_are_attended_as_stored(kv_type, v_type, group, head_dim, transform):
    shape = {"q_heads": 2 * group, "head_dim": head_dim}
    attention = operator("cuda", kv_type=kv_type, v_type=v_type, key_transform=transform, **SKETCH, **shape)
    q, k, v = tensors = qkv(3003, "cuda", **shape)
    feed(attention, tensors, 0, 3000)
    for past in range(3000, 3003):
        got = feed(attention, tensors, past, past + 1, "generate")[0]
        chosen = selected(attention)
        held = torch.cat(rig(attention).pieces(0, 0, past + 1, k), 1)
        for exact in (slice(4), slice(2944, past + 1)):
            held[0, exact], held[1, exact] = k[0, exact], v[0, exact]
        visible = reference.only(chosen, past + 1, 2 * group)
        # With the transform, values just before the window are exact on the CPU, and quantized on the GPU.
        close(got, reference.attention(q[0, past : past + 1], *held, visible)[0], 1e-2 if transform else 1e-5)
        assert [len(head) for head in chosen] == [128 + 256 + past + 1 - 2944] * 2


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0"])
def test_no_result_depends_on_what_is_hot(kv_type, monkeypatch):
    """Rewinds by a prompt and by a step, and failed steps, must leave no stale row."""
    first, second = qkv(3300, "cuda"), qkv(3300, "cuda")
    script = [(first, 0, 3000, "prefill"), *((first, i, i + 1, "generate") for i in range(3000, 3300))]
    script += [(second, i, i + 1, "generate") for i in range(2900, 3300)]
    script += [(second, 1000, 3290, "prefill"), *((first, i, i + 1, "generate") for i in range(3290, 3300))]
    runs = []
    for per_candidate in (0, 1, 3):
        monkeypatch.setattr(sizes, "HOT_PER_CANDIDATE", per_candidate)
        attention = operator("cuda", kv_type=kv_type, **SKETCH)
        outputs = [feed(attention, *step) for step in script]
        bad = [x * torch.nan if i == 2 else x for i, x in enumerate(second)]
        assert feed(attention, bad, 3300 - 1, 3300, "generate").isnan().all()
        with pytest.raises(ValueError, match="finite"):
            attention._backend.synchronize()
        outputs += [feed(attention, second, 3299, 3300, "generate")]
        runs.append(torch.cat(outputs, 1))
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2]) and runs[0].isfinite().all()


def test_a_repeated_query_fetches_next_to_nothing():
    attention, tensors = operator("cuda", max_seq_len=20000, kv_type="Q8_0", **SKETCH), qkv(19972, "cuda")
    tensors[0][:, -1] = tensors[0][:, -2]
    feed(attention, tensors, 0, 19970)
    counts = [(feed(attention, tensors, i, i + 1, "generate"), fetched(attention))[1] for i in (19970, 19971)]
    assert counts[0] == 2048 and counts[1] < 30


def test_rows_that_never_come_spoil_nothing():
    attention, tensors = operator("cuda", **SKETCH), qkv(3001, "cuda")
    feed(attention, tensors, 0, 3000)
    fail_with_a_dead_worker(attention, tensors, 3000)
    got, (q, k, v) = feed(attention, tensors, 3000, 3001, "generate"), tensors
    close(got[0], reference.attention(q[0, -1:], k[0], v[0], reference.only(selected(attention), 3001, 4))[0])


@pytest.mark.parametrize("reuse", [{"token_step": 2}, {"layer_step": 2}])
def test_a_selection_to_be_reused_is_left_to_the_cpu(reuse):
    tensors, outputs = qkv(3001, "cuda"), []
    for options in ({}, reuse):
        attention = operator("cuda", **SKETCH, **options)
        feed(attention, tensors, 0, 3000)
        outputs.append(feed(attention, tensors, 3000, 3001, "generate"))
        assert bool(fetched(attention)) != bool(options)
    close(*outputs, 5e-3)


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0", "BF16"])
def test_a_context_that_fits_is_never_fetched_and_gets_the_same_results(kv_type):
    first, second, runs, counts = qkv(20300, "cuda"), qkv(20300, "cuda"), [], []
    script = [(first, 0, 9000, "prefill"), (first, 9000, 20000, "prefill")]
    script += [(first, i, i + 1, "generate") for i in range(20000, 20300)]
    script += [(second, 5000, 20290, "prefill"), *((first, i, i + 1, "generate") for i in range(20290, 20300))]
    for limit in (0, 0.012, "auto"):
        attention = operator("cuda", max_seq_len=21000, kv_type=kv_type, gpu_cache_gb=limit, **SKETCH)
        steps = [(feed(attention, *step), step[3] == "generate" and fetched(attention)) for step in script]
        runs.append(torch.cat([out for out, _ in steps], 1))
        counts.append(sum(count for _, count in steps))
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])
    # Under the key transform a row may change until it leaves the latest 128, so each new one is fetched when needed.
    assert counts[0] >= counts[1] and counts[2] < (0.01 if kv_type == "Q4_0" else 0.002) * counts[0], counts


def test_sequences_share_the_limit():
    attention = operator("cuda", layers=1, max_seq_len=41000, kv_type="Q8_0", gpu_cache_gb=0.012, **SKETCH)
    tensors = qkv(40001, "cuda", batch=2)
    feed(attention, tensors, 0, 40000), feed(attention, tensors, 40000, 40001, "generate")
    assert 9e6 < sum(sequence.bytes("cuda") for sequence in attention._sequences) <= 12e6


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0", "BF16"])
@pytest.mark.parametrize("spoiled", [False, True])
def test_a_dense_question_takes_the_rows_that_are_hot_from_there(kv_type, spoiled):
    first, second, outputs, sent = qkv(40040, "cuda"), qkv(40040, "cuda"), [], []
    for limit in (0, "auto"):
        attention = operator("cuda", max_seq_len=41000, kv_type=kv_type, gpu_cache_gb=limit, **SKETCH)
        feed(attention, first, 0, 40000), feed(attention, first, 40000, 40001, "generate")
        (device,), (state,) = attention._backend.devices.values(), attention._sequences[0].gpu.values()
        if spoiled and limit:  # as if a step had evicted some rows
            with torch.inference_mode():
                state.hot.words[0][native.cuda().HOT_HEADER :][:48:16] = 0
        before = device.transfer.sent_bytes
        outputs.append(feed(attention, second, 40000, 40040))
        sent.append(device.transfer.sent_bytes - before)
    assert torch.equal(*outputs) and spoiled <= sent[1] < 0.03 * sent[0]
