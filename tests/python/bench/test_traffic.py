"""The bytes that a step reads, against counts made from the model's shape."""

import pytest

import engines
from sparse_kv.bench.traffic import Bandwidths, Traffic, measure_bandwidths, traffic_of

ROW = 2 * 2 * 34  # a token's keys and values in a layer: two KV heads of 32 channels, in Q8_0


def traffic(family="llama", length=8000, **options):
    with engines.engine(family, **options) as llm:
        return traffic_of(llm.model, llm._engine.info.cache, length)


def values(family, wanted):
    return sum(x.numel() for name, x in engines.stock_model(family).named_parameters() if wanted(name, x))


def test_a_step_reads_every_weight_but_the_embedding_table():
    assert traffic().weights == 4 * values("llama", lambda name, _: "embed" not in name)
    matrices = values("llama", lambda name, x: "embed" not in name and x.dim() == 2)
    assert traffic(quantize="int8").weights == matrices * 34 // 32 + 4 * values("llama", lambda _, x: x.dim() == 1)


def test_a_step_reads_only_the_chosen_experts():
    every, experts = (values("qwen3_moe", lambda name, _, part=part: part in name) for part in ("", ".experts."))
    assert traffic("qwen3_moe").weights == 4 * (every - 256 * 128 - experts * 2 // 4)


def test_dense_attention_reads_the_whole_cache_and_a_sliding_layer_its_window():
    assert traffic(budget="dense")[1:] == (2 * 8000 * ROW, 0, 2 * 8000 * ROW)
    assert traffic("mistral")[1:] == (2 * 24 * ROW, 0, 2 * 24 * ROW)


def test_sparse_attention_reads_the_sketch_the_candidates_and_the_budget():
    sparse = traffic()
    sketch, candidates = 8000 * 2 * 32 * 1.2 / 8, 4 * (512 - 4 - 64)
    assert sparse.attention == pytest.approx(2 * (sketch + (candidates + 512 + 68) * ROW / 2), rel=0.15)
    assert sparse.fetched == pytest.approx(2 * 0.08 * candidates * ROW, rel=0.01)


def test_the_estimate_adds_the_cards_time_and_the_buss():
    read = Traffic(weights=9 * 10**9, attention=10**9, fetched=10**8, cache=0)
    assert Bandwidths(500e9).tokens_per_second(read) == pytest.approx(50)
    assert Bandwidths(500e9, 20e9).tokens_per_second(read) == pytest.approx(40)


def test_a_bus_is_measured_only_for_a_gpu(device):
    rates = measure_bandwidths(device, 1)
    assert rates.memory > 0 and (rates.bus is None) == (device.type == "cpu")
