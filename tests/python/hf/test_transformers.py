"""SparseCache against the unmodified transformers model."""

import copy
import json
import pickle
import resource

import psutil
import pytest
import torch
import transformers

from models import FAMILIES, decode_logits, exact_cache, generate, logits, tokens, twins
from reference import ANCHORS, close
from sparse_kv import SparseCache

TOLERANCE = 2e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_and_decode_steps_give_the_stock_logits(family, device):
    ours, stock = twins(family, device)
    ids, cache = tokens(120, 2, device), exact_cache(ours, prefill_chunk_size=40)
    got = [logits(ours, chunk, cache) for chunk in ids.split([1, 31, 65, 1, 1, 1, 2, 17, 1], 1)]
    close(torch.cat(got, 1), logits(stock, ids), TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_equals_stock_with_and_without_our_cache(family, device):
    ours, stock = twins(family, device)
    ids = tokens(50, 2, device)
    mask = torch.ones_like(ids)
    mask[0, :20] = 0
    want = generate(stock, ids, attention_mask=mask)
    assert torch.equal(generate(ours, ids, exact_cache(ours), attention_mask=mask), want)
    assert torch.equal(generate(ours, ids, exact_cache(ours), attention_mask=mask, prefill_chunk_size=7), want)
    assert torch.equal(generate(ours, ids, attention_mask=mask), want)
    close(logits(ours, ids), logits(stock, ids), TOLERANCE)


@pytest.mark.parametrize(("kv_type", "error"), [("FP16", 0.003), ("BF16", 0.02), ("Q8_0", 0.03), ("Q4_0", 0.3)])
def test_small_formats_stay_near_stock(kv_type, error, device):
    ours, stock = twins(device=device)
    ids = tokens(420, 1, device)
    got, want = decode_logits(ours, ids, SparseCache(ours.config, None, kv_type), 400), logits(stock, ids)[:, 400:]
    assert 0 < (got - want).norm() / want.norm() < error


def test_our_cache_under_another_attention_raises():
    _, stock = twins(num_hidden_layers=1)
    for name in ("sdpa", "eager"):
        stock.set_attn_implementation(name)
        with pytest.raises(RuntimeError, match='attn_implementation="sparse_kv"'):
            logits(stock, tokens(5), exact_cache(stock))


def test_crop_truncate_and_prompt_lookup(device):
    ours, stock = twins(device=device)
    ids, cache = tokens(20, 1, device).repeat(1, 5), exact_cache(ours)
    logits(ours, ids, cache)
    lengths = []
    for rewind, argument in [(cache.crop, 0), (cache.crop, -3), (cache.truncate, 40)]:
        rewind(argument)
        lengths.append(cache.get_seq_length())
    assert lengths == [100, 97, 40]
    for rewind, argument in [(cache.crop, 3), (cache.truncate, 41), (cache.truncate, -1)]:
        with pytest.raises(ValueError, match=f"is {argument}"):
            rewind(argument)
    want = generate(stock, ids, count=30)
    assert torch.equal(generate(ours, ids, cache, count=30), want)
    assert torch.equal(generate(ours, ids, exact_cache(ours), count=30, prompt_lookup_num_tokens=4), want)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"num_return_sequences": 2, "do_sample": True}])
def test_beams_and_several_samples_equal_stock(options, device):
    ours, stock = twins(device=device)
    ids, results = tokens(60, 1, device), []
    for model, cache in [(ours, exact_cache(ours)), (stock, None)]:
        torch.manual_seed(1)
        results.append(generate(model, ids, cache, **options))
    assert torch.equal(*results)
    cache = exact_cache(ours)
    logits(ours, ids[:, :50], cache)
    with pytest.raises(ValueError, match="num_beams or num_return_sequences"):
        generate(ours, ids, cache, **options)
    cache.batch_repeat_interleave(options.get("num_beams", 2))
    torch.manual_seed(1)
    assert torch.equal(generate(ours, ids, cache, **options), results[1])


@pytest.mark.parametrize("anchor", ["QUEST", "SKETCH"])
@pytest.mark.parametrize("budget", [64, None])
def test_padded_rows_equal_their_runs_alone(anchor, budget, device):
    ours, _ = twins(device=device)
    ids = tokens(90, 2, device)
    mask = torch.ones_like(ids)
    mask[0, :85] = 0

    def run(rows, **options):
        return generate(ours, rows, exact_cache(ours, budget=budget, anchor_type=anchor), 80, **options)[:, -80:]

    assert torch.equal(run(ids, attention_mask=mask), torch.cat([run(ids[:1, 85:]), run(ids[1:])]))


def test_a_second_turn_may_be_padded_but_may_not_change_the_past():
    ours, stock = twins()
    ids, cache = tokens(40, 2), exact_cache(ours)
    mask = torch.ones_like(ids)
    mask[0, :5] = mask[1, 20:28] = 0
    logits(ours, ids[:, :20], cache, attention_mask=mask[:, :20], position_ids=(mask[:, :20].cumsum(1) - 1).relu())
    with pytest.raises(ValueError, match="attention_mask differs"):
        logits(ours, ids[:, 20:], cache, attention_mask=torch.ones_like(ids))
    assert torch.equal(generate(ours, ids, cache, attention_mask=mask), generate(stock, ids, attention_mask=mask))
    cache.truncate(24)
    assert torch.equal(generate(ours, ids, cache, attention_mask=mask), generate(stock, ids, attention_mask=mask))


def test_longrope_equals_one_stock_pass_or_says_why_not():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
    ours, stock = twins("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    ids, cache = tokens(100), exact_cache(ours)
    assert torch.equal(generate(ours, ids, cache), generate(stock, ids))
    assert cache.get_seq_length() == 111
    for prompt, options in [(ids, {"prefill_chunk_size": 32}), (ids[:, :60], {})]:
        cache = exact_cache(ours)
        with pytest.raises(ValueError, match="LongRoPE"):
            generate(ours, prompt, cache, 10, **options)
        assert cache.get_seq_length() == 64


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_sliding_layers_rewind_without_reading_again(family, device):
    ours, _ = twins(family, device)
    document, question, cache = tokens(100, 1, device), tokens(9, 1, device), exact_cache(ours)
    logits(ours, document, cache)
    logits(ours, tokens(40, 1, device), cache)
    cache.truncate(100)
    ids = torch.cat([document, question], 1)
    want, fed = generate(ours, ids, exact_cache(ours), 5), []
    ours.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].shape[1]))
    assert torch.equal(generate(ours, ids, cache, 5), want)
    assert fed == [9, 1, 1, 1, 1]


def test_a_second_turn_in_chunks_equals_fresh_or_raises():
    ours, stock = twins()
    cache = exact_cache(ours)
    ids = torch.cat([generate(ours, tokens(50), cache), tokens(30)], 1)
    try:
        got = generate(ours, ids, cache, prefill_chunk_size=16)
    except ValueError as error:
        assert "prefill_chunk_size" in str(error)
        got = generate(ours, ids, cache)
    assert torch.equal(got, generate(stock, ids))


@pytest.mark.parametrize("options", [{}, {"budget": 96}, {"budget": 128, "kv_type": "Q4_0", "anchor_type": "DYNAMIC"}])
def test_copies_share_blocks_and_threads_and_go_their_own_ways(options, device):
    ours, _ = twins(device=device)
    document = tokens(330, 1, device)
    first, second = (torch.cat([document, tokens(10, 1, device)], 1) for _ in range(2))

    def fresh():
        cache = exact_cache(ours, **options)
        logits(ours, document, cache)
        return cache

    wanted = [generate(ours, ids, fresh(), 40) for ids in (first, second)]
    cache = fresh()
    generate(ours, second, copy.deepcopy(cache), 2)
    threads, held = psutil.Process().num_threads(), cache.stats()["bytes"]
    twin = copy.deepcopy(cache)
    assert twin.stats()["bytes"] == held
    assert torch.equal(generate(ours, first, twin, 40), wanted[0])
    assert psutil.Process().num_threads() <= threads
    del twin
    assert cache.stats()["bytes"] == held
    assert torch.equal(generate(ours, second, cache, 40), wanted[1])


@pytest.mark.parametrize("anchor", ANCHORS)
@pytest.mark.parametrize("options", [{}, {"preselect_block": True, "preselect_block_count": 4, "token_step": 3}])
def test_the_budget_holds_for_every_selector(anchor, options, device):
    ours, _ = twins(device=device)
    cache = SparseCache(ours.config, 128, anchor_type=anchor, **options)
    generate(ours, tokens(1000, 1, device), cache, 40)
    stats = cache.stats()
    assert 96 < stats["tokens_attended"] <= stats["max_tokens_attended"] <= 128
    assert 0.09 < stats["attended_share"] < 0.128


def test_options_of_the_operator_take_effect(tmp_path, device):
    ours, _ = twins(device=device)
    path, ids = tmp_path / "kept.json", tokens(330, 1, device)
    options = {"topk": 2, "local_windows_len": 64, "block_size": 32, "dense_layer_num": 1, "max_seq_len": 332}
    cache = SparseCache(
        ours.config, **options, device=device, threads_num=1, use_attn_sparsity=True, attn_sparsity_path=path
    )
    generate(ours, ids, cache, 3)
    assert (cache.stats()["tokens_attended"], cache.stats()["max_tokens_attended"]) == (32 + 64 + 64 + 12, 332)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(line["token_idx"], line["layer_idx"]) for line in lines[::4]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert all((line["sparsity"] > 0.9999) == (line["layer_idx"] == 0) for line in lines)
    with pytest.raises(ValueError, match="max_seq_len"):
        logits(ours, ids[:, :1], cache)


def test_a_call_that_stops_between_layers_leaves_the_cache_as_it_was(device):
    ours, stock = twins(device=device)
    ids, cache = tokens(80, 1, device), exact_cache(ours)
    logits(ours, ids[:, :50], cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = ours.model.layers[1].register_forward_pre_hook(interrupt)
    for count in (20, 1):
        with pytest.raises(KeyboardInterrupt):
            logits(ours, tokens(count, 1, device), cache)
    hook.remove()
    close(decode_logits(ours, ids[:, 50:], cache, 1), logits(stock, ids)[:, 51:], TOLERANCE)


def test_the_captured_step_equals_the_model(device):
    ours, stock = twins(device=device)
    ids, cache = tokens(60, 2, device), exact_cache(ours)
    step = cache.capture(ours)
    with pytest.raises(RuntimeError, match="empty"):
        step(ids[:, :1])
    logits(ours, ids[:, :25], cache)
    close(torch.stack([step(token) for token in ids[:, 25:].split(1, 1)], 1), logits(stock, ids)[:, 25:], TOLERANCE)


@pytest.mark.parametrize("family", ["deepseek_v3", "lfm2", "t5", "llama4_text", "falcon_h1", "jamba"])
def test_unsupported_models_are_refused_by_name(family):
    extra = {"num_hidden_layers": 2, "layer_types": ["conv", "conv"]} if family == "lfm2" else {}
    with pytest.raises(ValueError, match=f"model type '{family}'"):
        SparseCache(transformers.AutoConfig.for_model(family, **extra))


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"budget": 4}, ValueError, "budget is 4"),
        ({"budget": 128, "local_windows_len": 128}, ValueError, "budget is 128"),
        ({"budget": -1}, ValueError, "budget"),
        ({"budget": 0.25}, TypeError, "budget"),
        ({"budget": None, "topk": 3}, ValueError, "topk"),
        ({"anchor_type": "QUEST", "anchor_num": 3}, ValueError, "anchor_num"),
        ({"device": "tpu"}, ValueError, "device"),
        ({"config": "llama"}, TypeError, "config"),
    ],
)
def test_bad_options_are_named(options, error, name):
    with pytest.raises(error, match=name):
        SparseCache(**{"config": transformers.LlamaConfig()} | options)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("phi3", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_a_window_in_the_config_counts_only_where_the_model_uses_it(family, changes):
    ours, stock = twins(family, sliding_window=8, **changes)
    ids = tokens(40)
    close(decode_logits(ours, ids, exact_cache(ours), 30), logits(stock, ids)[:, 30:], TOLERANCE)


def test_padding_inside_a_sliding_window_is_refused():
    ours, _ = twins("gemma2")
    with pytest.raises(ValueError, match="padding between tokens"):
        logits(ours, tokens(40), exact_cache(ours), attention_mask=torch.arange(40)[None] != 20)


@pytest.mark.parametrize("layers", [1, 32])
def test_another_model_s_config_is_refused(layers):
    with pytest.raises(ValueError, match=f"config has {layers} layers"):
        logits(twins()[0], tokens(5), SparseCache(transformers.LlamaConfig(num_hidden_layers=layers)))


def test_a_model_that_reads_its_cache_outside_attention_is_refused_by_name():
    ours, _ = twins("diffllama")
    with pytest.raises(RuntimeError, match="'diffllama'"):
        logits(ours, tokens(5), exact_cache(ours))


@pytest.mark.parametrize("options", [{"kv_type": "Q4_0"}, {"kv_type": "Q4_0", "block_size": 200}, {"kv_type": "Q8_0"}])
@pytest.mark.parametrize("budget", [None, 128])
def test_a_question_gets_the_same_logits_after_longer_ones(options, budget, device):
    ours, _ = twins(device=device)
    cache, question = SparseCache(ours.config, budget, **options), tokens(12, 1, device)
    logits(ours, tokens(700, 1, device), cache)
    answers = []
    for other in (400, 90, 3):
        answers.append(decode_logits(ours, question, cache, 7))
        cache.truncate(700)
        decode_logits(ours, tokens(other + 2, 1, device), cache, other)
        cache.truncate(700)
    assert torch.equal(answers[0], answers[1]) and torch.equal(answers[0], answers[2])


def test_a_config_that_turns_the_cache_off_works_or_is_named():
    ours, stock = twins(use_cache=False)
    ids, cache = tokens(20), exact_cache(ours)
    with pytest.raises(ValueError, match="use_cache=True"):
        generate(ours, ids, cache)
    cache.reset()
    assert torch.equal(generate(ours, ids, cache, use_cache=True), generate(stock, ids))


def test_pickling_points_to_save():
    ours, _ = twins()
    logits(ours, tokens(5), cache := exact_cache(ours))
    with pytest.raises(TypeError, match="save"):
        pickle.dumps(cache)


@pytest.mark.parametrize("max_seq_len", [64, None])
def test_a_cache_fits_within_a_limit_on_the_address_space(max_seq_len, request):
    ours, stock = twins()
    ids, limits = tokens(40), resource.getrlimit(resource.RLIMIT_AS)
    wanted = generate(stock, ids)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_AS, limits))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**32, limits[1]))
    assert torch.equal(generate(ours, ids, exact_cache(ours, max_seq_len=max_seq_len)), wanted)
