"""The engine when the host's or the GPU's memory runs short."""

import gc

import psutil
import pytest
import torch
import transformers

from engines import assert_stock, build, engine, exact_engine, greedy, outputs, prompt, run, worker
from sparse_kv import load
from sparse_kv.core import memory
from sparse_kv.core.native import cpu
from sparse_kv.models.graphs import gathered_experts

MIB = 1 << 20


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose cache takes 16 kB a token in FP32."""
    folder = tmp_path_factory.mktemp("wide")
    build("llama", head_dim=256, num_attention_heads=4, num_key_value_heads=4).save_pretrained(folder)
    return folder


def test_idle_prefixes_go_and_their_pages_return_when_another_program_needs_them(wide, device, monkeypatch):
    with load(wide, device=device, kv_type="FP32") as llm:
        wanted = [run(llm, [prompt(1000, seed)], 2) for seed in range(6)]
        resident, held = psutil.Process().memory_info().rss, llm._engine.cache_bytes()
        assert held > 90 * MIB
        monkeypatch.setattr(cpu, "available_memory", lambda: 40 * MIB)
        llm._engine.follow_free_memory()
        assert not llm._engine.cache_bytes() and psutil.Process().memory_info().rss < resident - 0.8 * held
        for seed in range(3):
            assert run(llm, [prompt(1000, seed)], 2) == wanted[seed] and llm._engine.cache_bytes() < held / 5


def test_only_as_many_prefixes_go_as_the_shortage_needs(wide, monkeypatch):
    with load(wide, device="cpu", kv_type="FP32") as llm:
        run(llm, [prompt(length) for length in (250, 1000, 251)], 1)
        plan = llm._engine.plan
        with monkeypatch.context() as patch:
            patch.setattr(cpu, "available_memory", lambda: plan.host_reserve - 2 * plan.block_bytes)
            llm._engine.follow_free_memory()
        assert [outputs(llm, prompt(n), greedy(1))[-1].cached_tokens for n in (1000, 250, 251)] == [999, 0, 0]


def test_the_cache_stays_within_cache_gb(wide):
    with load(wide, device="cpu", kv_type="FP32", cache_gb=0.02) as llm:
        for seed in range(4):
            run(llm, [prompt(600, seed)], 1)
            assert 0 < llm._engine.cache_bytes() <= 0.02e9


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
@pytest.mark.parametrize("step", [0, 1])
def test_a_step_that_runs_out_of_memory_once_is_taken_again(error, step):
    def short(*_):
        if next(steps) == step:
            raise error("none left")

    llm, prompts, steps = engine(), [prompt(9), prompt(12)], iter(range(99))
    with llm.model.register_forward_hook(short):
        assert_stock("llama", prompts, run(llm, prompts, 3))


def test_a_shortage_that_lasts_drops_the_requests_that_run_and_not_those_that_wait():
    def short(*_):
        raise MemoryError("none left")

    llm, failed = engine(max_num_seqs=2), []
    *running, waiting = (llm.add_request(prompt(length), greedy(1)) for length in (9, 12, 7))
    with llm.model.register_forward_hook(short):
        assert llm.step() == ([], 0)
        for _ in running:
            with pytest.raises(MemoryError) as raised:
                llm.step()
            failed.append(raised.value.request_id)
    assert failed == running and [number for number, _ in llm.step()[0]] == [waiting]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_prompt_that_runs_out_of_gpu_memory_goes_on_in_shorter_steps_which_then_recover(family, caplog):
    def short(_, inputs, __):
        if inputs[0].shape[1] > most:
            raise torch.OutOfMemoryError("none left")
        sizes.append(inputs[0].shape[1])

    llm, prompts, most, sizes = (
        exact_engine(family, max_num_batched_tokens=1200),
        [prompt(1100), prompt(12, 1)],
        300,
        [],
    )
    with llm.model.model.norm.register_forward_hook(short):
        assert_stock(family, prompts, run(llm, prompts))
        assert "steps now have at most 278 tokens" in caplog.text
        most = 1200
        run(llm, [prompt(1300, seed) for seed in range(10)], 1)
        assert max(sizes) == 1200
        most = 100
        with pytest.raises(MemoryError, match="none left"):
            run(llm, [prompt(600, 2)])


@pytest.mark.parametrize(("tokens", "gathers"), [(16, True), (17, False)])
def test_a_graph_of_many_tokens_never_copies_experts(tokens, gathers, monkeypatch):
    """Left to choose, transformers gathers in every graph on a GPU that is not a Hopper. The mock stands for that."""
    moe = transformers.integrations.moe
    monkeypatch.setattr(moe, "get_best_experts_implementation", lambda *_: "batched_mm", raising=False)
    model, products = engine("qwen3_moe", dtype="bfloat16").model, []
    monkeypatch.setattr(torch, "bmm", lambda x, y, bmm=torch.bmm: products.append(x) or bmm(x, y))
    with torch.no_grad(), gathered_experts(model, tokens):
        model.model.layers[0].mlp(torch.randn(1, tokens, 128, dtype=torch.bfloat16))
    assert bool(products) == gathers


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "qwen3_moe"])
def test_a_full_batch_stays_within_the_plan_and_the_process_is_held_to_it(family, caplog):
    gc.collect()  # earlier engines hold the process too
    with engine(family, device="cuda", dtype="bfloat16", max_model_len=8192) as llm:
        plan, before = worker(llm).plan, torch.cuda.memory_allocated()
        assert torch.cuda.get_per_process_memory_fraction() < 0.95
        torch.cuda.reset_peak_memory_stats()
        run(llm, [prompt(8000), *(prompt(50, seed) for seed in range(16))], 6)
        state = sum(x.bytes("cuda") for x in worker(llm).sequences.values()) + 17 * worker(llm).info.gpu_state_bytes(0)
        assert torch.cuda.max_memory_allocated() - before <= plan.gpu_step_bytes + state
    assert torch.cuda.get_per_process_memory_fraction() == 1 and "run short" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("release", ["6.8.0-generic", "6.6.87.2-microsoft-standard-WSL2"])
def test_a_small_tensor_does_not_keep_a_large_one_s_memory_from_the_next(release, monkeypatch):
    monkeypatch.setattr(memory.platform, "release", lambda: release)
    gc.collect()
    torch.cuda.empty_cache()
    device, (free, total) = torch.device("cuda", 0), torch.cuda.mem_get_info()
    with memory.gpu_limit(device, total - free + 3072 * MIB):
        torch.empty(2048 * MIB, dtype=torch.uint8, device=device)
        small, large = (torch.ones(size * MIB, dtype=torch.uint8, device=device) for size in (256, 2304))
        assert small.all() and large.all()


@pytest.mark.parametrize(
    ("release", "variables", "wanted"),
    [
        ("6.8.0-generic", {}, ["expandable_segments:True"] * 3 + ["expandable_segments:False"]),
        ("6.6.87.2-microsoft-standard-WSL2", {}, ["max_split_size_mb:64"] * 3 + ["expandable_segments:False"]),
        ("6.8.0-generic", {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, []),
    ],
)
def test_the_allocator_is_set_while_any_engine_holds_the_process_unless_the_user_has_set_it(
    release, variables, wanted, monkeypatch
):
    given, device, settings = [], torch.device("cuda", 0), torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(memory.platform, "release", lambda: release)
    monkeypatch.setattr(memory.os, "environ", variables)
    monkeypatch.setattr(memory, "_gpu_limits", {})
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda x: (settings(x), given.append(x)))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (900 * MIB, 1000 * MIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *_: None)
    with memory.gpu_limit(device, 800 * MIB), memory.gpu_limit(device, 900 * MIB):
        pass
    assert given == wanted
