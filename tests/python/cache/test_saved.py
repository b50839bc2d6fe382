"""A saved cache continues as the one that never stopped, and only with its own model."""

import copy
import functools
import gc
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from blocks import Blocks, i32
from models import exact_cache, generate, logits, tokens, twins
from operator_rig import feed, operator, qkv, selected
from saved_files import contents, fixed_twins, forge, pattern
from sparse_kv import SparseCache
from sparse_kv.cache.io.blocks import SKETCH_LAYOUT
from sparse_kv.core.checks import FLOATS
from sparse_kv.core.native import cpu
from sparse_kv.core.options import ANCHORS, FORMATS
from sparse_kv.policies.quest import QuestPolicy

KEPT = Path(__file__).parents[2] / "data"
SETTINGS = [
    *({"kv_type": kv_type, "anchor_type": anchor} for kv_type in FORMATS for anchor in ANCHORS),
    {"budget": None},
    {"v_type": "Q4_0", "block_size": 200},
    {"token_step": 4, "layer_step": 2},
    {"anchor_type": "QUEST", "token_step": 4, "block_selection_mode": "SHARED"},
    {"anchor_type": "DYNAMIC", "anchor_num": 3, "preselect_block": True, "preselect_block_count": 4},
]


def go_on(model, cache, ids):
    """Decode steps, a short prompt, and more steps."""
    return torch.cat([logits(model, some, cache) for some in ids.split([1, 1, 1, ids.shape[1] - 5, 1, 1], 1)], 1)


def in_new_process(folder):
    """The other half of the next test."""
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "moved", attn_implementation="sparse_kv")
    ids = torch.load(folder / "ids.pt")
    for weight in model.parameters():  # matrix products round by their operands' alignment, which a mapped file lacks
        weight.data = weight.data.clone()
    model.to(ids.device)
    torch.save(
        {path.name: go_on(model, SparseCache.load(path, model), ids) for path in folder.glob("*.skv")},
        folder / "out.pt",
    )


def test_every_format_and_selector_continues_exactly_in_a_new_process(device, tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # torch's own sums depend on it
    model, expected = twins(device=device, hidden_size=64)[0], {}
    prompt, ids = tokens(253, device=device), tokens(12, device=device)
    for i, options in enumerate(SETTINGS):
        cache = SparseCache(model.config, **{"budget": 96} | options)
        logits(model, prompt[:, :251], cache)
        for steps in (0, 2):  # straight after the prompt, and while generating
            for token in prompt[:, 251 : 251 + steps].split(1, 1) if steps else ():
                logits(model, token, cache)
            cache.save(tmp_path / f"{i}-{steps}.skv")
            expected[f"{i}-{steps}.skv"] = go_on(model, cache if steps else copy.deepcopy(cache), ids)
        assert cache.stats()["attended_share"] < 0.5 or "budget" in options
    model.save_pretrained(tmp_path / "model")
    shutil.move(tmp_path / "model", tmp_path / "moved")
    torch.save(ids, tmp_path / "ids.pt")
    code = (
        f"import sys; sys.path[:0] = {[str(each) for each in Path(__file__).parents[:2]]!r}; from test_saved import *; "
    )
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    subprocess.run(
        [sys.executable, "-c", code + f"in_new_process(Path({str(tmp_path)!r}))"], check=True, env=environment
    )
    got = torch.load(tmp_path / "out.pt")
    assert [name for name in expected if not torch.equal(got[name], expected[name])] == []


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2", "qwen3_5_text"])
def test_windows_and_recurrent_state_continue_and_rewind(family, device, tmp_path):
    (model, stock), ids = twins(family, device, hidden_size=64), tokens(112, device=device)
    logits(model, ids[:, :100], cache := exact_cache(model))
    cache.save(tmp_path / "a.skv")
    loaded = SparseCache.load(tmp_path / "a.skv", model)
    go_on(model, loaded, tokens(20, device=device))
    loaded.truncate(100)
    got = go_on(model, loaded, ids[:, 100:])
    assert torch.equal(got, go_on(model, cache, ids[:, 100:]))
    torch.testing.assert_close(got, logits(stock, ids)[:, 100:], atol=2e-3, rtol=0)


def test_a_padded_batch_keeps_its_padding_and_its_token_ids(tmp_path):
    model, ids, mask = twins(hidden_size=64)[0], tokens(91, batch=2), torch.ones(2, 91, dtype=torch.long)
    mask[0, :85] = 0
    logits(model, ids[:, :90], cache := SparseCache(model.config, 64), attention_mask=mask[:, :90])
    cache.save(tmp_path / "a.skv", token_ids=ids[:, :90])
    loaded = SparseCache.load(tmp_path / "a.skv", model)
    assert torch.equal(*(logits(model, ids[:, 90:], each, attention_mask=mask) for each in (cache, loaded)))
    assert cache.token_ids is None and torch.equal(loaded.token_ids, ids[:, :90])
    loaded.truncate(88)
    loaded.batch_select_indices([1])
    assert torch.equal(loaded.token_ids, ids[1:, :88])


@pytest.fixture
def saved(tmp_path):
    model, ids = fixed_twins()[0], tokens(312)
    logits(model, ids[:, :300], cache := SparseCache(model.config, 96))
    cache.save(tmp_path / "a.skv")
    return model, cache, tmp_path / "a.skv", ids[:, 300:]


def test_another_model_is_refused(saved):
    model, _, path, _ = saved
    for weight in ("embed_tokens.weight", "layers.0.mlp.down_proj.weight", "layers.1.self_attn.k_proj.weight"):
        other = copy.deepcopy(model)
        other.model.get_parameter(weight).data[3, 5] += 0.01
        with pytest.raises(ValueError, match=r"a\.skv is from another model: the weights differ"):
            SparseCache.load(path, other)
    other = copy.deepcopy(model)
    other.model.layers = other.model.layers[::-1]
    with pytest.raises(OSError, match="the weights differ"):
        SparseCache.load(path, other)
    other = copy.deepcopy(model)
    other.config.rope_parameters["rope_theta"] = 5e5
    with pytest.raises(ValueError, match=r"its rope_theta is 10000\.0, and this model's is 500000\.0"):
        SparseCache.load(path, other)


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(FLOATS, 2)))
def test_a_checkpoint_is_the_same_model_in_any_dtype(first, second, tmp_path):
    checkpoint = twins(hidden_size=64)[0].bfloat16()
    checkpoint.model.norm.weight.data[0] = 3e-7  # which float16 rounds
    one, other = copy.deepcopy(checkpoint).to(first), checkpoint.to(second)
    logits(one, tokens(9), cache := SparseCache(one.config))
    cache.save(tmp_path / "a.skv")
    assert logits(other, tokens(1), SparseCache.load(tmp_path / "a.skv", other)).isfinite().all()


def test_a_file_moves_between_instruction_sets_and_threads(saved, request):
    model, cache, path, ids = saved
    expected = go_on(model, cache, ids)
    request.addfinalizer(functools.partial(cpu.use_isa, cpu.active_isa()))
    for name, threads in zip(cpu.available_isas(), itertools.cycle([1, 2])):
        cpu.use_isa(name)
        got = go_on(model, SparseCache.load(path, model, threads_num=threads), ids)
        torch.testing.assert_close(got, expected, atol=1e-2, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("places", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_file_moves_between_cpu_and_gpu(places, tmp_path):
    first, second = (operator(place, layers=1, anchor_type="SKETCH", kv_type="Q4_0", topk=2) for place in places)
    q, k, v = qkv(1001)
    k[0, 500] = 2 * q[0, 1000].view(2, 2, 64).mean(1)
    feed(first, [x.to(places[0]) for x in (q, k, v)], 0, 1000)
    first.save(tmp_path / "a.skv", 1000)
    second.load(tmp_path / "a.skv", 1000)
    pairs = zip((first, second), places, strict=True)
    outputs = [feed(each, [x.to(place) for x in (q, k, v)], 1000, 1001, "generate").cpu() for each, place in pairs]
    torch.testing.assert_close(*outputs, atol=0.1, rtol=0)
    assert all(500 in head for head in selected(second))
    for state in second._sequences[0].gpu.values():
        assert state.progress[0, 3] == 992

    model, ids = twins(hidden_size=64)[0].to(places[0]), tokens(312)
    options = {"budget": 1000, "anchor_type": "DYNAMIC"}
    logits(model, ids[:, :300].to(places[0]), cache := SparseCache(model.config, **options))
    cache.save(tmp_path / "a.skv")
    expected = go_on(model, cache, ids[:, 300:].to(places[0])).cpu()
    got = go_on(model.to(places[1]), SparseCache.load(tmp_path / "a.skv", model), ids[:, 300:].to(places[1])).cpu()
    torch.testing.assert_close(got, expected, atol=0.05, rtol=0)


@pytest.mark.gpu
def test_graphs_continue_from_a_loaded_cache(tmp_path):
    model, ids = twins(device="cuda")[0], tokens(303, device="cuda")
    logits(model, ids[:, :300], cache := SparseCache(model.config, 96))
    cache.save(tmp_path / "a.skv")
    SparseCache.load(tmp_path / "a.skv", model).save(tmp_path / "b.skv")
    assert (tmp_path / "a.skv").read_bytes() == (tmp_path / "b.skv").read_bytes()
    steps = cache.capture(model), SparseCache.load(tmp_path / "b.skv", model).capture(model)
    assert all(torch.equal(*(step(token) for step in steps)) for token in ids[:, 300:].split(1, 1))


def test_load_takes_other_options_but_not_another_format(saved):
    model, _, path, ids = saved
    for options in ({"budget": None}, {"budget": 1000, "anchor_type": "QUEST"}):
        go_on(model, loaded := SparseCache.load(path, model, **options), ids)
        assert loaded.stats()["attended_share"] == 1
    with pytest.raises(ValueError, match="has kv_type Q8_0, and this cache has FP16"):
        SparseCache.load(path, model, kv_type="FP16")
    with pytest.raises(ValueError, match="DYNAMIC anchors"):
        SparseCache.load(path, model, anchor_type="DYNAMIC", budget=1000)
    with pytest.raises(ValueError, match="holds 300 tokens, and max_seq_len is 299"):
        SparseCache.load(path, model, max_seq_len=299)


def test_a_policy_must_be_given_again(tmp_path):
    model, ids = fixed_twins()[0], tokens(312)
    logits(model, ids[:, :300], cache := SparseCache(model.config, block_size=16, policy=QuestPolicy()))
    cache.save(tmp_path / "a.skv")
    with pytest.raises(ValueError, match="saved with the policy QuestPolicy"):
        SparseCache.load(tmp_path / "a.skv", model)
    loaded = SparseCache.load(tmp_path / "a.skv", model, policy=QuestPolicy())
    assert torch.equal(go_on(model, loaded, ids[:, 300:]), go_on(model, cache, ids[:, 300:]))


def test_summaries_in_another_layout_are_made_again(saved):
    model, cache, path, ids = saved
    metadata, tensors = contents(path)
    metadata["cache"]["summary_layout"] = "sketch-0"
    forge(path, metadata, tensors | {"0.0.summaries": torch.full((5, 7), 255, dtype=torch.uint8)})
    assert torch.equal(go_on(model, SparseCache.load(path, model), ids), go_on(model, cache, ids))


def test_tokens_that_were_rewound_do_not_reach_the_file(saved, tmp_path):
    model, cache, path, ids = saved
    logits(model, ids, cache)
    cache.truncate(300)
    cache.save(tmp_path / "b.skv")
    assert (tmp_path / "b.skv").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("how", ["load_state_dict", "data", "another model"])
def test_keys_of_earlier_weights_are_not_saved_as_those_of_later_ones(how, loaded, saved, tmp_path):
    model, cache, path, _ = saved
    cache, other = SparseCache.load(path, model) if loaded else cache, copy.deepcopy(model)
    for each in (other, model)[: 1 + (how == "data")]:
        each.model.layers[0].self_attn.k_proj.weight.data *= 1.5
    if how == "load_state_dict":
        model.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="not those that filled this cache"):
        cache.save(tmp_path / "b.skv", model=other if how == "another model" else None)


def test_a_prompt_that_differs_from_the_loaded_token_ids_is_refused(tmp_path):
    (model, stock), ids = fixed_twins(), tokens(60)
    logits(model, ids[:, :50], cache := exact_cache(model))
    cache.save(tmp_path / "a.skv", token_ids=ids[:, :50])
    loaded, other = SparseCache.load(tmp_path / "a.skv", model), ids.index_fill(1, torch.tensor(30), 1)
    with pytest.raises(ValueError, match=r"truncate\(30\)"):
        generate(model, other, loaded)
    with pytest.raises(ValueError, match="truncate"):
        generate(model, other[:, :40], loaded)
    assert torch.equal(generate(model, ids, copy.deepcopy(loaded)), generate(stock, ids))
    loaded.truncate(30)
    assert torch.equal(generate(model, other, loaded), generate(stock, other))


def test_save_needs_tokens_and_a_model(tmp_path):
    model = fixed_twins()[0]
    with pytest.raises(RuntimeError, match="the cache is empty"):
        (cache := SparseCache(model.config)).save(tmp_path / "a.skv")
    logits(model, tokens(5), cache)
    with pytest.raises(ValueError, match=r"token_ids has shape \[1, 4\], and needs \[1, 5\]"):
        cache.save(tmp_path / "a.skv", token_ids=tokens(4))
    model = copy.deepcopy(model)
    gc.collect()
    with pytest.raises(RuntimeError, match="pass it as model="):
        cache.save(tmp_path / "a.skv")
    cache.save(tmp_path / "a.skv", model=model)
    assert SparseCache.load(tmp_path / "a.skv", model).get_seq_length() == 5


@pytest.mark.parametrize(
    "options",
    [
        {"anchor_num": 2, "preselect_block": True, "preselect_block_count": 4, "token_step": 4},
        {"anchor_type": "SKETCH", "kv_type": "Q4_0", "block_selection_mode": "SEPARATE", "layer_step": 2},
    ],
)
def test_the_operator_continues_in_a_used_object(options, device, tmp_path):
    def generate(attention, begin, end):
        steps = itertools.product(range(begin, end), (0, 1))
        return torch.stack([feed(attention, rows, at, at + 1, "generate", layer) for at, layer in steps])

    first, second = (operator(device, topk=2, **options) for _ in range(2))
    rows, others = qkv(400, device, batch=2), qkv(500, device, batch=2)
    for layer in (0, 1):
        feed(first, rows, 0, 380, layer=layer)
        feed(second, others, 0, 500, layer=layer)
    generate(first, 380, 382)
    first.save(tmp_path / "a.skv", torch.tensor([382]))
    first.save(tmp_path / "short.skv", 300)
    second.load(tmp_path / "a.skv", 382)
    assert torch.equal(first.preselect_block_table, second.preselect_block_table)
    assert torch.equal(generate(first, 382, 390), generate(second, 382, 390))

    first.load(tmp_path / "a.skv", 300)
    second.load(tmp_path / "short.skv", 300)
    assert torch.equal(generate(first, 300, 303), generate(second, 300, 303))
    with pytest.raises(ValueError, match="length is 304, and some layer has stored only 303"):
        first.save(tmp_path / "a.skv", 304)
    with pytest.raises(ValueError, match=r"length is 301, and .*short.skv holds 300 tokens"):
        first.load(tmp_path / "short.skv", 301)


@pytest.mark.parametrize(("kv_type", "anchor"), list(zip(itertools.cycle(FORMATS), ANCHORS)))
def test_dumped_blocks_come_back_from_block_zero(kv_type, anchor, tmp_path):
    first, second = (Blocks(kv_type=kv_type, anchor_type=anchor, head_dim=80) for _ in range(2))
    for layer in (0, 1):
        first.write(first.keys(700), first.keys(700), layer=layer)
        first.weigh(torch.rand(1, 700, 4), layer)
    first.run(first.cache.calc_anchor_all_layers(first.table, i32(700)))
    first.run(first.cache.dump_kvcache(first.table[0], 690, tmp_path / "a.skv"))
    second.run(second.cache.load_kvcache(tmp_path / "a.skv"))
    second.table = second.table.flip(1)
    q, more = first.query(), torch.rand(1, 690, 4)
    assert second.cache.get_cache_total_len() == 690
    assert all(map(torch.equal, first.read([690], 1), second.read([690], 1)))
    for _ in range(2):
        assert torch.equal(first.attend(q, [690], 3, 1, layer=1)[0], second.attend(q, [690], 3, 1, layer=1)[0])
        first.weigh(more, 1), second.weigh(more, 1)


def test_file_tasks_keep_their_place_in_the_queue(tmp_path):
    blocks, path = Blocks(layer_num=1), tmp_path / "a.skv"
    cache, table = blocks.cache, blocks.table.flip(1)
    old, new, out = blocks.span().normal_(), blocks.span().normal_(), blocks.span()
    write = [cache.get_and_update_kvcache_fp16(x, x, 0, table, 64, i32(0), 2048) for x in (old, new)]
    read = cache.get_kvcache_fp16(out, out, 0, 0, table, 64, i32(2048))
    for task in (write[0], cache.dump_kvcache(table[0], 2048, path), write[1], cache.load_kvcache(path), read):
        blocks.pool.submit(task)
    blocks.pool.sync()
    assert torch.equal(out, old)
    blocks.pool.submit(cache.load_kvcache(tmp_path / "missing.skv"))
    with pytest.raises(FileNotFoundError):
        blocks.pool.sync()
    blocks.pool.sync()
    with pytest.raises(ValueError, match="holds 2048 tokens, and max_block_num"):
        (small := Blocks(layer_num=1, blocks=63)).run(small.cache.load_kvcache(path))


@pytest.mark.gpu
def test_a_file_task_waits_for_its_stream(tmp_path):
    blocks, stream = Blocks(), torch.cuda.current_stream()
    torch.cuda._sleep(10**9)
    blocks.pool.submit_with_cuda_stream(stream.cuda_stream, blocks.cache.dump_kvcache(i32(0), 5, tmp_path / "a.skv"))
    blocks.pool.sync_with_cuda_stream(stream.cuda_stream)
    assert not (tmp_path / "a.skv").exists()
    stream.synchronize()
    assert contents(tmp_path / "a.skv")[1]["0.0.counts"].tolist() == [5, 0]


# tests/data holds files that version 1 wrote. Every later release must open them, so they are never made again.


def kept_cache():
    """The model, the stock one, the tokens, and a cache like the one that was saved."""
    (model, stock), ids = fixed_twins(), (pattern(1, 274, seed=99) * 127 + 128).long()
    cache = SparseCache(model.config, 200, "Q8_0", v_type="Q4_0", token_step=4)
    for some in ids[:, :262].split([260, 1, 1], 1):
        logits(model, some, cache)
    return model, stock, ids, cache


def kept_operator():
    attention = operator(
        layers=1,
        q_heads=2,
        kv_heads=1,
        head_dim=32,
        block_size=16,
        local_windows_len=16,
        topk=2,
        kv_type="FP16",
        anchor_num=2,
        preselect_block=True,
        preselect_block_count=4,
    )
    return attention, [pattern(1, 131, heads, 32, seed=seed) for seed, heads in enumerate((2, 1, 1))]


def test_a_cache_of_version_1_loads(tmp_path):
    model, stock, ids, fresh = kept_cache()
    loaded, path = SparseCache.load(KEPT / "cache_v1.skv", model), KEPT / "cache_v1.skv"
    assert torch.equal(loaded.token_ids, ids[:, :262])
    torch.testing.assert_close(*(go_on(model, each, ids[:, 262:]) for each in (loaded, fresh)), atol=0.02, rtol=0)
    dense = go_on(model, SparseCache.load(path, model, budget=None), ids[:, 262:])
    torch.testing.assert_close(dense, logits(stock, ids)[:, 262:], atol=0.05, rtol=0)

    # If the sketch's bytes change, its layout needs another name.
    metadata, tensors = contents(path)
    if metadata["cache"]["summary_layout"] == SKETCH_LAYOUT:
        forge(tmp_path / "a.skv", metadata, {name: x for name, x in tensors.items() if "summaries" not in name})
        SparseCache.load(tmp_path / "a.skv", model).save(tmp_path / "b.skv")
        assert torch.equal(contents(tmp_path / "b.skv")[1]["0.1.summaries"], tensors["0.1.summaries"])


def test_an_operator_file_of_version_1_loads():
    (fresh, rows), (loaded, _) = kept_operator(), kept_operator()
    feed(fresh, rows, 0, 130)
    loaded.load(KEPT / "operator_v1.skv", 130)
    torch.testing.assert_close(*(feed(each, rows, 130, 131, "generate") for each in (fresh, loaded)))
    assert selected(loaded) == selected(fresh) and len(selected(loaded)[0]) == 67
