"""The engine's batching and sharing, against the unmodified model."""

import random
import re
from pathlib import Path

import pytest
import torch
import transformers

from engines import (
    assert_stock,
    build,
    config_engine,
    drain,
    engine,
    exact_engine,
    greedy,
    passes,
    prompt,
    run,
    tokens_read,
    worker,
)
from sparse_kv import LLM, SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen3", "phi3", "gemma2", "mixtral", "qwen3_5_text", "qwen3_5_moe_text"]
)
def test_a_chunked_batch_of_mixed_lengths_equals_stock(family, device):
    prompts = [prompt(300), prompt(1), prompt(41), prompt(250)]
    answers = run(exact_engine(family, max_num_batched_tokens=128, device=device), prompts, [3, 9, 1, 12])
    assert list(map(len, answers)) == [3, 9, 1, 12]
    assert_stock(family, prompts, answers)


@pytest.mark.hub
@pytest.mark.parametrize("offload", [{}, {"enable_cpu_offload": True, "num_gpu_blocks": 1}], ids=["kept", "offload"])
def test_smollm2_equals_transformers_alone_and_in_a_batch(offload):
    llm = LLM(SMOL, dtype="fp32", kvcache_block_size=256, max_num_batched_tokens=300, device="cpu", **offload)
    texts = ["The capital of France is", "Hi", " ".join(map(str, range(100, 181)))][: 3 if offload else 2]
    alone, outputs = llm.generate(texts[0], greedy(4), use_tqdm=False), llm.generate(texts, greedy(4), use_tqdm=False)
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert_stock(stock, map(llm.tokenizer.encode, texts), [output["token_ids"] for output in outputs])
    assert alone == outputs[:1] and "Paris" in outputs[0]["text"]


def test_quantized_requests_equal_their_runs_alone_as_others_come_and_go(device):
    prompts, counts = [prompt(300), prompt(40), prompt(7), prompt(90)], [2, 50, 50, 20]
    llm = engine(kv_type="Q8_0", device=device)
    ids = [llm.add_request(ids, greedy(count)) for ids, count in zip(prompts[:3], counts, strict=False)]
    finished = dict(pair for _ in range(25) for pair in llm.step()[0])
    ids.append(llm.add_request(prompts[3], greedy(counts[3])))
    finished |= drain(llm)
    alone = engine(kv_type="Q8_0", max_num_seqs=1, device=device)
    assert [finished[number] for number in ids] == run(alone, prompts, counts)


def test_steps_keep_to_their_limits_and_mix_decodes_with_prompts():
    llm = config_engine(max_num_batched_tokens=50, max_num_seqs=2)
    with passes(llm) as seen:
        run(llm, [prompt(20), prompt(120), prompt(5)], 4)
    counts = [context.cu_seqlens_q.diff().tolist() for context in seen]
    assert counts == [[20, 30], [1, 49], [1, 41], [1, 1], [1, 5], [1, 1], [1], [1]]


@pytest.mark.parametrize("together", [False, True])
def test_a_prefix_is_read_once_to_its_last_token(together, device):
    llm, prefix = config_engine(device=device, enforce_eager=True), prompt(600)
    prompts = [[*prefix, 3, 4, 5], [*prefix, 6, 7], prefix]
    with passes(llm) as seen:
        answers = run(llm, prompts, 3) if together else [run(llm, [ids], 3)[0] for ids in prompts]
    assert_stock("llama", prompts, answers)
    assert tokens_read(seen) == 603 + 2 + 1 + 3 * 2
    tables = {tuple(row) for context in seen for row in context.block_tables.tolist()}
    assert {table[:2] for table in tables} == {(0, 1)} and len({table[2] for table in tables}) >= 3


def test_a_conversation_goes_on_from_its_generated_tokens():
    llm, first = config_engine(), prompt(250)
    second = [*first, *run(llm, [first], 20)[0], 9, 9]
    with passes(llm) as seen:
        assert_stock("llama", [second], run(llm, [second], 1))
    assert tokens_read(seen) == 3


def test_equal_blocks_after_different_ones_are_not_shared():
    llm, prompts = config_engine(), [prompt(256, seed) + prompt(257) for seed in (1, 2)]
    with passes(llm) as seen:
        assert_stock("llama", prompts, [run(llm, [ids], 1)[0] for ids in prompts])
    assert tokens_read(seen) == 2 * 513
    assert not set(seen[0].block_tables[0].tolist()) & set(seen[1].block_tables[0].tolist())


@pytest.mark.parametrize("field", ["num_kvcache_blocks", "num_cpu_kvcache_blocks"])
def test_requests_wait_for_blocks_and_one_that_cannot_fit_is_refused(field):
    llm, prompts = config_engine(enable_cpu_offload=True, **{field: 4}), [prompt(250, seed) for seed in range(3)]
    count = 300 if field == "num_kvcache_blocks" else 8
    with passes(llm) as seen:
        with pytest.raises(ValueError, match="needs 5 blocks of 256, and num_kvcache_blocks is 4"):
            run(llm, [prompt(5), prompt(1000)], 100)
        assert not seen and llm.is_finished()
        answers = run(llm, prompts, count)
    assert list(map(len, answers)) == [count] * 3
    assert_stock("llama", prompts, answers)
    assert max(len(context.context_lens) for context in seen) == (1 if count == 300 else 2)


def test_a_full_store_gives_up_old_prefixes_and_stays_right():
    llm, rng = exact_engine(num_kvcache_blocks=5, max_num_batched_tokens=200), random.Random(0)
    prompts = [prompt(600, rng.randrange(3))[: rng.randrange(1, 600)] + prompt(rng.randrange(1, 9)) for _ in range(14)]
    assert_stock("llama", prompts, run(llm, prompts, 3))


def test_streaming_reports_each_token_and_abort_frees_the_place():
    llm, streamed = engine(max_num_seqs=1), []
    running, waiting = llm.add_request(prompt(30), greedy(99)), llm.add_request(prompt(9), greedy(99))
    kept = llm.add_request(prompt(12), greedy(3), on_token=streamed.append)
    assert [llm.step(), llm.step()] == [([], 30), ([], -1)]
    for number in (running, waiting, running):
        llm.abort(number)
    assert llm.step() == ([], 12) and len(streamed) == 1
    run(llm, [prompt(4)])  # which finishes the other on its way
    assert drain(llm) == {kept: streamed} and llm.step() == ([], 0)
    assert_stock("llama", [prompt(12)], [streamed])
    llm.exit()
    with pytest.raises(RuntimeError, match="has exited"):
        llm.add_request(prompt(3))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_step_that_is_interrupted_can_be_taken_again(family, device):
    llm, prompts = (
        exact_engine(family, max_num_batched_tokens=200, enforce_eager=True, device=device),
        [prompt(9), prompt(300)],
    )
    ids, finished = [llm.add_request(each, greedy(4)) for each in prompts], {}

    def interrupt(*_):
        raise KeyboardInterrupt

    while not llm.is_finished():
        with llm.model.model.layers[-1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            llm.step()
        finished.update(llm.step()[0])
    assert_stock(family, prompts, [finished[number] for number in ids])


def test_an_interrupted_generate_leaves_no_requests():
    llm = engine()
    with llm.model.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run(llm, [prompt(100), prompt(3)])
    assert llm.is_finished()
    assert_stock("llama", [prompt(100)], run(llm, [prompt(100)]))


@pytest.mark.parametrize("length", [40, 100])
def test_longrope_uses_one_table_throughout(tmp_path, length):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
    stock = build("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    stock.save_pretrained(tmp_path)
    llm = LLM(tmp_path, max_model_len=length + 8, max_num_batched_tokens=32, device="cpu")
    assert_stock(stock, [prompt(length)], run(llm, [prompt(length)]))


@pytest.mark.parametrize(
    ("prompts", "params", "error", "message"),
    [
        ([[]], None, ValueError, "prompt is empty"),
        ([[1, 256]], None, ValueError, "token id of the prompt is 256"),
        ([[1.5]], None, TypeError, "token id of the prompt is 1.5"),
        ([1, 2], None, TypeError, "prompt is a int"),
        (["\ud800"], None, ValueError, "not valid Unicode"),
        (None, None, TypeError, "prompts is a NoneType"),
        ([[1]], [None, None], ValueError, "sampling_params has 2 entries"),
        ([[1]], {}, TypeError, "sampling_params is a dict"),
        ([[1] * 90], SamplingParams(max_tokens=11), ValueError, r"max_model_len \(100\)"),
    ],
)
def test_bad_requests_are_refused_by_name(prompts, params, error, message):
    llm = engine(max_model_len=100)
    with pytest.raises(error, match=message):
        llm.generate(prompts, params, use_tqdm=False)
    assert llm.is_finished() and not worker(llm).sequences


def test_a_model_with_other_layers_is_refused_before_its_weights_are_read(tmp_path):
    transformers.AutoConfig.for_model("falcon_h1").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"falcon_h1.*hybrid layers"):
        LLM(tmp_path)


@pytest.mark.hub
def test_the_manuals_examples_run():
    text, names = (Path(__file__).parents[3] / "docs/engine.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    assert "Paris" in names["outputs"][0]["text"] and names["finished"] == [(names["request"], names["tokens"])]
