"""The bounded set of blocks on the model's device. On the CPU it exists only where num_gpu_blocks asks for it."""

import pytest
import torch

from engines import assert_stock, config_engine, prompt, run, worker
from sparse_kv import XAttentionPolicy


def offloading(blocks, family="llama", **fields):
    llm = config_engine(family, enable_cpu_offload=True, num_gpu_blocks=blocks, **fields)
    return llm, worker(llm).blocks


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize("count", [0, 3])
def test_several_sequences_larger_than_the_set_equal_stock(count, family, device):
    llm, blocks = offloading(count, family, max_num_batched_tokens=400, device=device)
    prompts = [prompt(765), prompt(30), prompt(765)[:600] + prompt(5), prompt(318)]
    assert_stock(family, prompts, run(llm, prompts, 6))
    assert len(blocks.slots) == count == llm.config.num_gpu_kvcache_blocks


@pytest.mark.parametrize("kv_type", ["Q8_0", "Q4_0"])
def test_quantized_answers_do_not_depend_on_which_blocks_are_kept(kv_type, device):
    llms = [offloading(count, kv_type=kv_type, max_num_batched_tokens=260, device=device)[0] for count in (1, 4)]
    assert run(llms[0], [prompt(890)], 10) == run(llms[1], [prompt(890)], 10)


@pytest.mark.parametrize(
    ("field", "count"), [("num_gpu_blocks", 1), ("num_gpu_blocks", 3), ("num_gpu_kvcache_blocks", 2)]
)
def test_only_the_blocks_that_do_not_fit_are_loaded_again(field, count, device):
    llm = config_engine(enable_cpu_offload=True, device=device, **{field: count})
    run(llm, [prompt(768)], 3)
    resident = (
        device.type == "cuda" and count == 3
    )  # a graph then finds the token after the blocks among its latest rows
    assert worker(llm).blocks.loaded_tokens == 2 * (768 + 769 - 256 * count - resident)


@pytest.mark.parametrize(("policy", "evicted"), [("lru", 1), ("fifo", 0), ("engines.Newest", 2)])
def test_the_policy_decides_which_block_goes(policy, evicted):
    (llm, blocks), prompts = offloading(3, offload_policy=policy), [prompt(330, seed) for seed in range(4)]
    for i in (0, 1, 2, 0):
        run(llm, [prompts[i]], 2)
    before = dict(blocks.slots)
    assert_stock("llama", prompts[3:], run(llm, prompts[3:], 2))
    assert [slot for name, slot in before.items() if name not in blocks.slots] == [evicted]


def test_sparse_prefill_does_not_depend_on_which_blocks_are_kept(device):
    answers = []
    for count in (1, 5):
        policy = XAttentionPolicy(threshold=0.3, use_triton=False, min_length=0, use_bsa=False)
        llm, _ = offloading(count, policy=policy, max_num_batched_tokens=512, device=device)
        answers.append(run(llm, [prompt(1300)], 4))
    assert answers[0] == answers[1] != run(config_engine(), [prompt(1300)], 4)


def test_a_users_policy_hears_of_every_change():
    llm, blocks = offloading(1, offload_policy="engines.Newest", num_kvcache_blocks=4)
    for ids, count in ((prompt(330), 3), (prompt(330, 1), 2), (prompt(1000), 1)):
        run(llm, [ids], count)
    assert blocks.policy.events == [
        ("allocated", 0, 2),
        ("access", 0, 3),
        ("evicted", 0),
        ("allocated", 0, 5),
        ("evicted", 0),
    ]


def test_a_victim_that_is_no_candidate_is_refused():
    llm, _ = offloading(1, offload_policy="engines.Absent")
    run(llm, [prompt(330)], 2)
    with pytest.raises(ValueError, match="select_victim's result is 99"):
        run(llm, [prompt(330, 1)], 2)


def test_without_offload_the_gpus_blocks_are_all_there_are():
    with pytest.raises(ValueError, match="enable_cpu_offload=True"):
        run(config_engine(num_gpu_blocks=2), [prompt(600)])
    assert len(run(offloading(2)[0], [prompt(600)], 1)[0]) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("buffers", "streams"), [(1, 1), (2, 3), (5, 2)])
def test_pieces_cross_on_every_stream_and_buffer(buffers, streams):
    llm, _ = offloading(1, num_kv_buffers=buffers, num_transfer_streams=streams, device="cuda")
    transfer, used = worker(llm).backend.device(llm.model.device).transfer, set()
    transfer.piece_blocks, copy = 1, transfer._copy

    def late(stream, runs, image, to_device):
        if to_device:
            used.add((stream.cuda_stream, image.data_ptr()))
            with torch.cuda.stream(stream):
                torch.cuda._sleep(2_000_000)
        copy(stream, runs, image, to_device)

    transfer._copy = late
    assert_stock("llama", [prompt(2000)], run(llm, [prompt(2000)], 4))
    assert [len(set(each)) for each in zip(*used, strict=True)] == [streams, buffers]
