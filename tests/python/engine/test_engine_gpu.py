"""What the engine does only on a GPU: graphs, and fitting into its memory."""

import pytest
import torch

from engines import assert_stock, engine, passes, prompt, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("eager", [False, True])
def test_graphs_follow_a_batch_that_shrinks_and_refills(eager, family):
    llm = engine(family, enforce_eager=eager, max_num_seqs=11, device="cuda")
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
        engine(enable_cpu_offload=True, device="cuda", **fields, **more)
        for more in ({}, {"max_num_seqs": 1, "enforce_eager": True})
    )
    assert run(batched, prompts, counts) == run(alone, prompts, counts)


@pytest.mark.parametrize("offload", [False, True])
def test_long_sequences_read_their_blocks_from_the_gpu(offload, monkeypatch):
    monkeypatch.setattr("sparse_kv.engine.worker.STREAMS_FROM", 512)
    llm, prompts = engine(enable_cpu_offload=offload, device="cuda"), [prompt(509), prompt(1024), prompt(5)]
    assert_stock("llama", prompts, run(llm, prompts))
    assert len(llm._engine.executor.worker.blocks.slots) == 2 + 4


def test_gpu_memory_utilization_bounds_the_blocks():
    counts = [
        engine(gpu_memory_utilization=share, max_num_seqs=10**5, device="cuda").config.num_gpu_blocks
        for share in (0.5, 0.9)
    ]
    assert counts[0] < counts[1] < 0.9 * torch.cuda.mem_get_info()[1] / (256 * 1024)
    with pytest.raises(MemoryError, match="gpu_memory_utilization"):
        engine(gpu_memory_utilization=1e-4, device="cuda")
    with pytest.raises(MemoryError, match="enable_cpu_offload=True"):
        engine(num_kvcache_blocks=10**6, device="cuda")
