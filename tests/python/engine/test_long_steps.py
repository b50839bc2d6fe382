"""Long steps, which take many chunks of a prompt through one layer before the next."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

from engines import assert_stock, cached_tokens, drain, engine, exact_engine, greedy, prompt, run, stock_model, worker
from sparse_kv.cache.kv_cache import RowReader
from sparse_kv.core import interrupts
from sparse_kv.core.memory import GpuMemoryError
from sparse_kv.documents.answering import Document
from sparse_kv.engine import worker as worker_module
from sparse_kv.engine.memory_plan import plan_memory
from sparse_kv.models import forward
from sparse_kv.models.chunking import ChunkedFeedForward
from sparse_kv.models.spec import ModelSpec
from sparse_kv.policies import sketch_prefill

CHUNK, LONGEST, PROMPT = 32, 256, prompt(1700)
STEPS = [*[CHUNK] * 16, *[128] * 4, 256, 256, 164]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """A CPU's plan has no long steps, and a GPU's are too long for a test."""
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(forward.CHUNKS, device, CHUNK)
    longest = {"long_step_tokens": LONGEST}
    monkeypatch.setattr(worker_module, "plan_memory", lambda *x: dataclasses.replace(plan_memory(*x), **longest))


@contextlib.contextmanager
def widths(module):
    """The tokens of each of a module's calls."""
    seen = []
    with module.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1])):
        yield seen


def step_widths(llm):
    return widths(llm.model.get_input_embeddings())


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "qwen3_5_text", "qwen3_moe", "gpt_oss"])
def test_the_answer_is_the_unmodified_model_s(family, device):
    with step_widths(llm := exact_engine(family, device=device)) as seen:
        answers = run(llm, [PROMPT], 4)
    assert seen[: len(STEPS)] == STEPS
    assert_stock(family, [PROMPT], answers)


def test_all_but_attention_takes_a_chunk_at_a_time():
    layer = (llm := exact_engine("qwen3_5_text")).model.model.layers[0]
    with widths(layer.mlp.down_proj) as feed_forward, widths(layer.linear_attn.out_proj) as recurrent:
        run(llm, [PROMPT], 1)
    assert max(feed_forward) == max(recurrent) == CHUNK and "forward" not in vars(layer.mlp)


@pytest.mark.parametrize("prefill", ["dense", "sketch"])
def test_a_step_reads_each_earlier_row_once(prefill, device, monkeypatch):
    monkeypatch.setitem(sketch_prefill.SPANS, device.type, 128)
    monkeypatch.setitem(sketch_prefill.SketchPrefillPolicy._min_lengths, device.type, 0)
    llm = engine(prefill=prefill, device=device, dtype="float16" if device.type == "cuda" else "auto")
    with mock.patch.object(RowReader, "pieces", autospec=True, side_effect=RowReader.pieces) as pieces:
        run(llm, [PROMPT], 1)
    read = [call.args[2:4] for call in pieces.call_args_list if call.args[1] == 0]
    assert read == [(0, sum(STEPS[:count])) for count in range(1, len(STEPS))]


def test_a_hybrid_keeps_the_checkpoints_of_short_steps():
    kept = []
    for options in ({}, {"max_num_batched_tokens": LONGEST}):
        run(llm := exact_engine("lfm2", **options), [PROMPT], 1)
        kept.append(cached_tokens(llm, PROMPT[:1400] + prompt(9), "lfm2"))
    assert kept[0] == kept[1] > 1024


def test_a_prompt_beside_another_request_keeps_to_short_steps():
    llm = exact_engine()
    llm.add_request(prompt(5), greedy(200, ignore_eos=True)), llm.add_request(PROMPT, greedy(1))
    with step_widths(llm) as seen:
        drain(llm)
    assert max(seen) == CHUNK


def test_progress_moves_between_layers_and_an_interruption_loses_only_the_step():
    document, told = Document(None, (llm := exact_engine())._engine), []

    def progress(tokens):
        told.append(tokens)
        if sum(told) == 1024 + LONGEST // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        document.read(PROMPT, progress)
    interrupts.check()
    assert document.ids == PROMPT[:1024] and cached_tokens(llm, PROMPT) == 1024


def test_a_long_step_that_runs_out_of_memory_is_halved():
    llm = exact_engine()
    execute = worker(llm)._forward

    def short_of_memory(chunks):
        if len(chunks[0].token_ids) > 100:
            raise GpuMemoryError("out of memory")
        return execute(chunks)

    with mock.patch.object(worker(llm), "_forward", short_of_memory), step_widths(llm) as seen:
        assert_stock("llama", [PROMPT], run(llm, [PROMPT], 2))
    assert seen[16:20] == [64] * 4


def test_a_model_with_other_large_blocks_takes_none():
    model = stock_model()
    assert ChunkedFeedForward(model, spec := ModelSpec.of(model.config), CHUNK).applies()
    with mock.patch.dict(model.model.layers[1]._modules, experts=torch.nn.Linear(4, 4)):
        assert not ChunkedFeedForward(model, spec, CHUNK).applies()


@pytest.mark.gpu
def test_a_gpu_plans_them_and_frees_its_hot_rows_for_them(monkeypatch):
    monkeypatch.setattr(worker_module, "plan_memory", plan_memory)
    llm, hot = engine(device="cuda"), []
    assert llm._engine.plan.long_step_tokens > LONGEST

    def look(_, given):
        states = [x for sequence in worker(llm).sequences.values() for x in sequence.gpu.values()]
        hot.append((given[0].shape[1] > CHUNK, any(state.hot.words for state in states)))

    with llm.model.model.norm.register_forward_pre_hook(look):
        answer = run(llm, [PROMPT], 8)
    assert (True, False) in hot and (True, True) not in hot and len(answer[0]) == 8
