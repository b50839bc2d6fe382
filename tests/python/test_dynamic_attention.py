"""DynamicScaledDotProductAttention against float64, on the CPU and on a GPU."""

import json

import psutil
import pytest
import torch

import reference
from blocks import i32
from operator_rig import feed, operator, qkv, rig, selected
from reference import ANCHORS, close

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.mark.parametrize("chunks", [[999], [256, 256, 256, 231], [1, 31, 33, 934]])
def test_the_last_token_fits_and_the_next_is_refused(chunks, device):
    attention, tensors = operator(device, max_seq_len=1000), qkv(1001, device)
    want, past = reference.attention(*(x[0, :1000] for x in tensors))[0], 0
    for size in chunks:
        close(feed(attention, tensors, past, past + size)[0], want[past : past + size])
        past += size
    close(feed(attention, tensors, 999, 1000, "generate")[0], want[999:])
    for mode in ("generate", "prefill"):
        with pytest.raises(ValueError, match="max_seq_len"):
            feed(attention, tensors, 1000, 1001, mode)
    close(feed(attention, tensors, 999, 1000, "generate")[0], want[999:])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "head_dim"), [(7, 1, 80), (8, 8, 96), (16, 2, 256), (8, 1, 512), (3, 1, 36)]
)
def test_batches_and_shapes_equal_float64(dtype, q_heads, kv_heads, head_dim, device):
    shape = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim}
    attention, tensors = operator(device, block_size=100, **shape), qkv(304, device, 2, dtype, **shape)
    steps = [(0, 170, "prefill"), (170, 298, "prefill"), *((i, i + 1, "generate") for i in range(298, 304))]
    got = torch.cat([feed(attention, tensors, *step) for step in steps], 1)
    assert (got.dtype, got.device.type) == (dtype, device.type)
    for b in range(2):
        close(got[b], reference.attention(*(x[b] for x in tensors))[0], TOLERANCES[dtype])


def test_an_earlier_past_len_rewinds_and_a_later_one_is_refused(device):
    attention, first, second = operator(device), qkv(300, device), qkv(300, device)
    feed(attention, first, 0, 200)
    for mode in ("prefill", "generate"):
        with pytest.raises(ValueError, match="past_len is 201"):
            feed(attention, first, 201, 202, mode)
    mixed = [torch.cat([a[:, :70], b[:, 70:]], 1) for a, b in zip(first, second, strict=True)]
    want = reference.attention(*(x[0] for x in mixed))[0]
    step = attention.apply(0, 1, torch.tensor([70], device=device), *(x[:, 70:71] for x in mixed), "generate")
    close(step[0, :, 0], want[70])
    close(feed(attention, mixed, 71, 300)[0], want[71:])


@pytest.mark.parametrize("mode", ["SHARED", "SEPARATE"])
@pytest.mark.parametrize("anchor", ANCHORS)
def test_generation_attends_the_sink_the_window_and_topk(anchor, mode, device):
    options = {"anchor_type": anchor, "anchor_num": ANCHORS[anchor], "block_selection_mode": mode}
    attention, tensors = operator(device, topk=3, dense_layer_num=1, **options), qkv(1040, device)
    for layer in range(2):
        feed(attention, tensors, 0, 1000, layer=layer)
    for length in range(1001, 1041):
        q, k, v = tensors[0][0, length - 1 : length], tensors[1][0, :length], tensors[2][0, :length]
        close(feed(attention, tensors, length - 1, length, "generate")[0], reference.attention(q, k, v)[0])
        got = feed(attention, tensors, length - 1, length, "generate", layer=1)[0]
        heads = selected(attention)
        for head in heads:
            assert len(head) == len(set(head)) == 32 + 3 * 32 + 64 + length % 32
            assert set(head) >= {*range(32), *range((length // 32 - 2) * 32, length)}
        assert (heads[0] == heads[1]) == (mode == "SHARED")
        close(got, reference.attention(q, k, v, reference.only(heads, length, 4))[0])


@pytest.mark.parametrize("chunks", [[1000], [400, 400, 200], [499, 500, 1], [500, 495, 5]])
@pytest.mark.parametrize("announced", [True, False])
def test_dynamic_anchors_find_what_the_last_queries_wanted_however_the_prompt_is_cut(chunks, announced, device):
    attention, tensors = operator(device, topk=1, prefill_chunk_size=500), qkv(1001, device)
    wanted = torch.randn(64, device=device)
    tensors[0][:, 900:990] += wanted
    tensors[0][:, 1000] += wanted
    tensors[1][:, 333] += 2 * wanted
    past = 0
    for size in chunks:
        attention.remaining_length = 1000 - past if announced else 0
        feed(attention, tensors, past, past + size, "generate" if size == 1 else "prefill")
        past += size
    attention.clear_importance(torch.tensor([1000]))
    feed(attention, tensors, 1000, 1001, "generate")
    assert all(333 in head for head in selected(attention))


def test_preselection_attends_the_blocks_that_the_manual_names(device):
    attention = operator(device, layers=3, topk=8, preselect_block=True, preselect_block_count=8)
    layers, best = [qkv(1320, device) for _ in range(3)], []
    for layer, tensors in enumerate(layers):
        tensors[0] *= 2
        feed(attention, tensors, 0, 1000, layer=layer)
        importance = reference.weights(tensors[0][0, 872:1000], tensors[1][0, :1000]).softmax(-1).sum(1).mean(0)
        scores = torch.stack([importance[max(0, 32 * i - 8) : 32 * i + 40].mean() for i in range(29)])
        best.append(scores.topk(8).indices.tolist())
    table = attention.preselect_block_table.tolist()
    assert table[2] == best[2]
    for row, own in zip(table[:2], best, strict=False):
        assert set(row) == {*best[2][:5], *[block for block in own if block not in best[2][:5]][:3]}
    for length in range(1001, 1321):
        for layer, (q, k, v) in enumerate(layers):
            named = [i for i in range(length) if i // 32 in (0, *table[layer]) or i // 32 >= 29]
            want = reference.attention(
                q[0, length - 1 : length], k[0, :length], v[0, :length], reference.only([named], length, 4)
            )
            close(feed(attention, (q, k, v), length - 1, length, "generate", layer)[0], want[0])
    feed(attention, layers[2], 1100, 1320, layer=2)
    assert attention.preselect_block_table[2].tolist() != table[2]


def test_steps_are_counted_unless_an_index_is_given(device):
    attention, tensors, picks = operator(device, topk=3, token_step=3, anchor_type="BLOCK_MEAN"), qkv(1006, device), []
    feed(attention, tensors, 0, 1000)
    for past, index in enumerate([-1, -1, -1, -1, 0, 1], 1000):
        attention.apply(0, 1, past, *(x[:, past : past + 1] for x in tensors), "generate", index)
        picks.append(selected(attention)[0][:128])
    assert picks[0] == picks[1] == picks[2] != picks[3] != picks[4] == picks[5]


def test_swap_stores_a_chunk_and_returns_whole_blocks(device):
    attention, (_, k, v) = operator(device), qkv(100, device, 2)
    attention.swap_in_and_swap_out(0, i32(0, 0), 70, k[:, :70], v[:, :70])
    new_k, new_v = (torch.stack([x[0, 70:90], x[1, 10:30]]) for x in (k, v))
    got_k, got_v = attention.swap_in_and_swap_out(0, i32(70, 10), 20, new_k, new_v)
    assert got_k.shape == (2, 96, 2, 64)
    assert torch.equal(got_k[0, :90], k[0, :90]) and torch.equal(got_v[1, :30], v[1, :30])
    assert not got_k[0, 90:].any() and not got_v[1, 30:].any()


@pytest.mark.parametrize("mask_mode", [None, "tril", "triu"])
@pytest.mark.parametrize("use_softmax", [True, False])
def test_scores_of_one_block_add_up_in_the_scratch(mask_mode, use_softmax, device):
    attention, (q, k, _) = operator(device), qkv(50, device)
    lower = torch.ones(20, 50, dtype=torch.bool).tril(30)
    visible = {None: lower | True, "tril": lower, "triu": ~lower}[mask_mode]
    scores = reference.weights(q[0, :20], k[0], visible, scale=None if use_softmax else 1.0)
    want = (scores.softmax(-1) if use_softmax else scores).nan_to_num(0.0, neginf=0.0).sum(1).T
    for _ in range(2):
        attention.get_attn_score_one_block(1, 4, q[0, :20], k[0], 45, 50, mask_mode, use_softmax)
    assert attention.cache_importance.shape == (256, 32, 4)
    got = attention.cache_importance[attention.prefix_block_table[1].long()].flatten(0, 1)
    close(got[45:95], 2 * want, 1e-4)
    assert not got[:45].any() and not got[95:].any()


def test_windowed_scores_and_the_last_chunk_step_can_be_called_directly(device):
    attention, (q, k, v) = operator(device, preselect_block=True, preselect_block_count=4), qkv(500, device)
    attention.get_attn_score(0, 1, i32(200), 300, q[:, 200:], k)
    window = torch.ones(300, 500, dtype=torch.bool).tril(200).triu(137)
    want = reference.weights(q[0, 200:], k[0], window, scale=1.0).nan_to_num(neginf=0.0).sum(1).T
    close(attention.cache_importance.flatten(0, 1)[:500], want, 1e-3)
    attention.get_preselect_block_table_and_attn_score(0, 1, i32(200), 300, q[:, 200:], k)
    close(attention.cache_importance.flatten(0, 1)[:500], reference.weights(q[0, -128:], k[0]).softmax(-1).sum(1).T)
    direct = attention.preselect_block_table
    feed(attention, (q, k, v), 0, 500)
    assert torch.equal(direct, attention.preselect_block_table) and direct[0].min() >= 0


def test_sparsity_is_recorded_as_json_lines(tmp_path, device):
    path = tmp_path / "sparsity.json"
    attention, tensors = operator(device, topk=2, use_attn_sparsity=True, attn_sparsity_path=path), qkv(501, device)
    feed(attention, tensors, 0, 500, layer=1)
    feed(attention, tensors, 500, 501, "generate", layer=1)
    q, table = tensors[0][:, 500:], attention.prefix_block_table
    kept = reference.weights(q[0], tensors[1][0]).softmax(-1).cpu() * reference.only(selected(attention), 501, 4)
    attention.get_attn_sparsity(q, 1, table, i32(501), table, i32(501), 7, 2, 2, path)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(x["token_idx"], x["layer_idx"], x["head_idx"]) for x in lines] == [
        (t, 1, h) for t in (0, 7) for h in range(4)
    ]
    close(torch.tensor([line["sparsity"] for line in lines]), kept.sum(-1).flatten().repeat(2))


def test_calc_anchor_changes_no_answer_and_clearing_starts_again(device):
    tensors, outputs = qkv(601, device), []
    for calculated in (False, True):
        attention = operator(device, topk=2, anchor_type="QUEST", anchor_num=2)
        feed(attention, tensors, 0, 600)
        if calculated:
            attention.calc_anchor(torch.tensor([601], device=device))
        outputs.append(feed(attention, tensors, 600, 601, "generate"))
    assert torch.equal(*outputs)
    attention.clear_kvcache(601)
    with pytest.raises(ValueError, match="past_len"):
        feed(attention, tensors, 600, 601, "generate")
    close(feed(attention, tensors, 0, 1, "generate")[0], tensors[2][0, :1].repeat_interleave(2, 1))


def test_a_batch_with_one_bad_row_stores_nothing(device):
    attention, tensors = operator(device, kv_type="FP16"), qkv(200, device, 2, torch.bfloat16)
    feed(attention, tensors, 0, 100)
    before = feed(attention, tensors, 100, 101, "generate")
    bad = qkv(200, device, 2, torch.bfloat16)
    bad[2][1, 150, 0, 0] = 1e5
    with pytest.raises(ValueError, match="65504"):
        feed(attention, bad, 50, 200)
    assert torch.equal(feed(attention, tensors, 100, 101, "generate"), before)


@pytest.mark.parametrize(("kv_type", "bits"), [("FP16", 16), ("Q8_0", 8.5), ("Q4_0", 4.5)])
def test_memory_follows_the_tokens_stored(kv_type, bits):
    shape, resident = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}, psutil.Process().memory_info
    k = torch.randn(1000, 8, 128)
    start = resident().rss
    attention = operator(
        layers=8, max_seq_len=10**6, block_size=128, kv_type=kv_type, anchor_type="BLOCK_MEAN", **shape
    )
    assert resident().rss - start < 4e6
    for past in range(0, 16000, 1000):
        for layer in range(8):
            rig(attention).write(layer, past, k, k)
    size = 16000 * 8 * 2048 * bits / 8
    assert 0.95 * size < resident().rss - start < 1.1 * size
    del attention
    assert resident().rss - start < 0.05 * size


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"q_heads": 30, "kv_heads": 8}, "num_attention_heads is 30"),
        ({"anchor_type": "QUEST"}, "anchor_num is 1"),
        ({"anchor_type": "BLOCK_MEAN", "anchor_num": 2}, "anchor_num is 2"),
        ({"anchor_type": "FIXED", "anchor_num": 33}, "anchor_num is 33"),
        ({"block_selection_mode": "ALL"}, "block_selection_mode"),
        ({"device": "cuda:99"}, "device"),
        ({"threads_num": 0}, "threads_num"),
    ],
)
def test_bad_options_are_named(options, name):
    with pytest.raises(ValueError, match=name):
        operator(**options)


def test_bad_calls_are_named():
    attention, (q, k, v) = operator(), qkv(4)
    calls = {
        "mode": (0, 1, 0, q, k, v, "decode"),
        "layer_idx": (2, 1, 0, q, k, v),
        "max_batch_size": (0, 33, 0, q, k, v),
        "past_len": (0, 1, -1, q, k, v),
        "query_states": (0, 1, 0, q, k, v, "generate"),
        "value_states": (0, 1, 0, q, k, v[:, :3]),
    }
    for name, arguments in calls.items():
        with pytest.raises(ValueError, match=name):
            attention.apply(*arguments)
    with pytest.raises(TypeError, match="key_states"):
        attention.apply(0, 1, 0, q, k.half(), v)
