"""What the engine does only on a GPU: graphs, and fitting into its memory."""

import copy

import pytest
import torch

from engines import assert_stock, config_engine, passes, prompt, run, stock_model, worker

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("eager", [False, True])
def test_graphs_follow_a_batch_that_shrinks_and_refills(eager, family):
    llm = config_engine(family, enforce_eager=eager, max_num_seqs=11, device="cuda")
    prompts, counts = [prompt(3 + 19 * i) for i in range(15)], [6 + 5 * (i * 7 % 15) for i in range(15)]
    with passes(llm) as seen:
        assert_stock(family, prompts, run(llm, prompts, counts))
        seen.clear()
        assert_stock(family, prompts[:4], run(llm, prompts[:4], 20))
    assert len(seen) == (20 if eager else 1)


@pytest.mark.parametrize("fields", [{"sparse_policy": "SKETCH"}, {"sparse_policy": "QUEST", "sparse_topk_blocks": 1}])
def test_sparse_requests_in_graphs_equal_their_eager_runs_alone(fields):
    prompts, counts = [prompt(1500), prompt(20), prompt(2300), prompt(1500)[:1300] + prompt(9)], [9, 30, 20, 14]
    batched, alone = (
        config_engine(enable_cpu_offload=True, device="cuda", **fields, **more)
        for more in ({}, {"max_num_seqs": 1, "enforce_eager": True})
    )
    assert run(batched, prompts, counts) == run(alone, prompts, counts)


@pytest.mark.parametrize("offload", [False, True])
def test_long_sequences_read_their_blocks_from_the_gpu(offload, monkeypatch):
    monkeypatch.setattr("sparse_kv.engine.worker.STREAMS_FROM", 512)
    llm, prompts = config_engine(enable_cpu_offload=offload, device="cuda"), [prompt(509), prompt(1024), prompt(5)]
    assert_stock("llama", prompts, run(llm, prompts))
    assert len(worker(llm).blocks.slots) == 2 + 4


def test_gpu_memory_utilization_bounds_the_blocks():
    counts = [
        config_engine(gpu_memory_utilization=share, max_num_seqs=10**5, device="cuda").config.num_gpu_blocks
        for share in (0.5, 0.9)
    ]
    assert counts[0] < counts[1] < 0.9 * torch.cuda.mem_get_info()[1] / (256 * 1024)
    with pytest.raises(MemoryError, match="gpu_memory_utilization"):
        config_engine(gpu_memory_utilization=1e-4, device="cuda")
    with pytest.raises(MemoryError, match="enable_cpu_offload=True"):
        config_engine(num_kvcache_blocks=10**6, device="cuda")


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_moe", "mixtral"])
def test_linear_attention_and_experts_replay_in_graphs(family, caplog):
    llm, prompts = config_engine(family, device="cuda"), [prompt(9 + 30 * i) for i in range(9)]
    with passes(llm) as seen:
        assert_stock(family, prompts, run(llm, prompts, 20))
    assert len(seen) == 3 and "without a CUDA graph" not in caplog.text


def test_a_model_that_waits_for_the_host_runs_without_a_graph(caplog):
    llm = config_engine(device="cuda")
    with llm.model.model.layers[1].register_forward_pre_hook(lambda _, inputs: float(inputs[0].sum()) and None):
        assert_stock("llama", [prompt(40)], run(llm, [prompt(40)]))
    assert caplog.text.count("without a CUDA graph") == 1
    assert_stock("llama", [prompt(9), prompt(8)], run(llm, [prompt(9), prompt(8)]))
    assert [kind.sequences for kind, own in worker(llm)._runner._graphs.items() if own.graph] == [2]


def test_a_prefix_hit_takes_over_the_sketch_and_the_hot_rows():
    """The second question parts from the first inside the document, where the rows that were hot are stale."""
    fields = {"budget": 200, "enable_cpu_offload": True, "num_gpu_blocks": 0, "device": "cuda"}
    llm, prompts = (
        config_engine(**fields),
        [prompt(3000) + prompt(9), prompt(3000)[:2000] + prompt(1100), prompt(3000) + prompt(7)],
    )
    sketches = set()
    for ids in prompts:
        assert run(llm, [ids], 12) == run(config_engine(**fields), [ids], 12)
        sketches |= {own.sketch.tiles[0].data_ptr() for x in worker(llm).sequences.values() for own in x.gpu.values()}
    assert len(sketches) == 1


def test_the_context_is_lowered_to_what_fits_and_the_estimate_holds(monkeypatch):
    """The estimate is of what a sequence needs. Spare memory, which is taken back when others come, is left out."""
    monkeypatch.setattr("sparse_kv.gpu.hot_rows.HotBudget.update", lambda *_: None)
    hf_config = copy.deepcopy(stock_model().config)
    hf_config.max_position_embeddings = 2**28
    fields = {"hf_config": hf_config, "budget": 200, "enable_cpu_offload": True, "num_gpu_blocks": 0, "device": "cuda"}
    llm = config_engine(max_model_len=None, gpu_memory_utilization=0.99, **fields)
    assert 10**5 < llm.config.max_model_len < 2**28
    run(llm, [prompt(3000)], 3)
    assert 0.8 < worker(llm).sequences[0].bytes("cuda") / worker(llm).info.gpu_state_bytes(3002) < 1.05


@pytest.mark.parametrize("blocks", [3, 64])
def test_exact_decoding_of_long_sequences_replays_a_graph(blocks, monkeypatch):
    """With three blocks, the GPU holds only some of what the batch reads."""
    monkeypatch.setattr("sparse_kv.engine.worker.STREAMS_FROM", 512)
    llm = config_engine(enable_cpu_offload=True, num_gpu_blocks=blocks, device="cuda")
    prompts = [prompt(1000), prompt(1000)[:800] + prompt(200), prompt(700)]
    with passes(llm) as seen:
        assert_stock("llama", prompts, run(llm, prompts, 300))
    assert len(seen) < 10 or blocks == 3
