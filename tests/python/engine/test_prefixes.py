"""What the engine reuses: prefixes in memory, and saved caches."""

import copy

import pytest
import torch
import transformers

import models
from engines import (
    assert_stock,
    build,
    cached_tokens,
    config_engine,
    drain,
    engine,
    exact_engine,
    folder,
    greedy,
    outputs,
    passes,
    prompt,
    run,
    stock_model,
    tokens_read,
    worker,
)
from release import golden
from sparse_kv import LLM, SamplingParams, SparseCache

HYBRIDS = ["lfm2", "qwen3_5_text", "gemma4_text"]


def saved(path, family, ids, device="cpu", token_ids=True, **options):
    model = copy.deepcopy(stock_model(family)).to(device)
    model.set_attn_implementation("sparse_kv")
    ids = torch.tensor(ids, device=device).view(-1, len(ids) if isinstance(ids[0], int) else len(ids[0]))
    models.logits(model, ids, cache := SparseCache(model.config, **{"kv_type": "FP32"} | options))
    cache.save(path, token_ids=ids if token_ids else None)
    return path


@pytest.mark.parametrize("family", ["llama", "gemma3_text", *HYBRIDS])
@pytest.mark.parametrize(("length", "block_size"), [(700, 128), (300, 32), (9, 200)])
def test_a_cache_goes_from_sparse_cache_to_the_engine_through_a_file(family, length, block_size, device, tmp_path):
    llm = config_engine(family, device=device, enforce_eager=True)
    assert llm.load_prefix(saved(tmp_path / "a.skv", family, prompt(length), device, block_size=block_size)) == prompt(
        length
    )
    for question in (prompt(7), prompt(300, 1), prompt(1)):
        with passes(llm) as seen:
            assert cached_tokens(llm, prompt(length) + question, family) == length
        assert tokens_read(seen) == len(question) + 2
    llm.reset_prefix_cache()
    assert not worker(llm).sequences and cached_tokens(llm, prompt(length) + prompt(7), family) == 0


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "gemma3", "q4_0", "index", "gpu"])
@pytest.mark.parametrize(("continuation", "budget"), [("dense", None), ("sparse", 64)])
def test_the_releases_files_load_as_prefixes(name, continuation, budget, tmp_path):
    golden.save_model(name, tmp_path)
    llm = LLM(tmp_path, device="cpu", kv_type="Q4_0" if name == "q4_0" else "Q8_0", budget=budget, max_num_seqs=1)
    ids, wanted = llm.load_prefix(golden.cache_path(name)), golden.expected(name, continuation).log_softmax(-1)
    question = golden.prompt_ids(continuation).view(-1).tolist()
    seen = outputs(llm, ids + question, greedy(6, ignore_eos=True, logprobs=0))
    assert [output.token_ids[0] for output in seen] == golden.expected_ids(name, continuation)[0].tolist()
    assert seen[0].cached_tokens == len(ids) > 256
    got = torch.tensor([output.logprobs[0].logprob for output in seen])
    torch.testing.assert_close(got, wanted.view(-1, wanted.shape[-1])[-6:].amax(-1), atol=0.005, rtol=0)


def test_a_file_that_cannot_be_a_prefix_is_refused_with_the_cause(tmp_path):
    llm, path = exact_engine(num_kvcache_blocks=2, max_model_len=600), tmp_path / "a.skv"
    for family, ids, options, message in [
        ("llama", prompt(70), {"token_ids": False}, "save the cache again with token_ids="),
        ("llama", prompt(70), {"kv_type": "Q8_0"}, "set kv_type to Q8_0"),
        ("llama", [prompt(70)] * 2, {}, "several sequences"),
        ("llama", prompt(601), {}, "max_model_len is 600"),
        ("qwen3", prompt(70), {}, "from another model"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.load_prefix(saved(path, family, ids, **options))
    with pytest.raises(MemoryError, match="needs 3 blocks"):
        llm.load_prefix(saved(path, "llama", prompt(513)))
    data = saved(path, "llama", prompt(300)).read_bytes()
    path.write_bytes(data[:-9000] + bytes([data[-9000] ^ 1]) + data[-8999:])
    with pytest.raises(OSError, match="is damaged"):
        llm.load_prefix(path)
    assert not worker(llm).sequences and cached_tokens(llm, prompt(300) + prompt(2)) == 0


@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_an_aborted_request_keeps_what_it_had_read(family, device):
    llm = exact_engine(family, max_num_batched_tokens=100, device=device)
    number = llm.add_request(prompt(900), greedy(3))
    for _ in range(3):
        llm.step()
    llm.abort(number)
    assert cached_tokens(llm, prompt(900), family) == 300


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_reuses_a_repeat_a_turn_and_the_place_where_questions_part(family, device):
    llm, document = exact_engine(family, device=device), prompt(400)
    assert [cached_tokens(llm, document + prompt(9, seed), family) for seed in range(3)] == [0, 256, 400]
    first = document + prompt(9)
    assert cached_tokens(llm, first, family) == 408
    assert cached_tokens(llm, first + prompt(5), family) == 409
    assert cached_tokens(llm, first + run(llm, [first], 30)[0] + prompt(5), family) == 409 + 29


def test_equal_requests_of_a_hybrid_are_kept_once():
    llm = engine("lfm2", num_kvcache_blocks=8)
    assert len(set(map(tuple, run(llm, [prompt(513)] * 40, 1)))) == 1 == len(worker(llm).sequences)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_open_ended_answers_reserve_nothing_and_cannot_deadlock(family, device):
    llm = config_engine(family, num_kvcache_blocks=3, max_model_len=300, enable_cpu_offload=True, device=device)
    prompts = [prompt(230, seed) for seed in range(3)]
    with passes(llm) as seen:
        answers = run(llm, prompts, None)
    assert list(map(len, answers)) == [70] * 3 and len(seen[0].context_lens) == 3
    assert_stock(family, prompts, answers)


def test_an_open_ended_answer_ends_with_the_blocks():
    seen = outputs(exact_engine(num_kvcache_blocks=1, max_model_len=4096), prompt(250), greedy(None))
    assert (len(seen), seen[-1].finish_reason) == (7, "length")


def test_a_short_request_is_served_during_a_long_prefill():
    llm = engine(max_num_batched_tokens=256, max_model_len=8192)
    long, _ = llm.add_request(prompt(8000), greedy(1)), llm.step()
    short = llm.add_request(prompt(5), greedy(3))
    finished = dict(pair for _ in range(3) for pair in llm.step()[0])
    assert list(finished) == [short] and long in llm._engine.scheduler.running
    assert_stock("llama", [prompt(5)], [finished[short]])


@pytest.mark.parametrize("how", ["load_state_dict", "data", "one value"])
def test_prefixes_of_other_weights_are_not_reused(how, device):
    llm, other = exact_engine(device=device, max_num_batched_tokens=200), build("llama")
    run(llm, [prompt(300)])
    llm.add_request(prompt(300, 1), greedy(2))
    llm.step()
    with torch.no_grad():
        for weight in (
            [other.model.layers[0].self_attn.v_proj.weight[1:2, 1]] if how == "one value" else other.parameters()
        ):
            weight.add_(torch.randn_like(weight), alpha=0.1)
    if how == "data":
        for ours, theirs in zip(llm.model.parameters(), other.parameters(), strict=True):
            ours.data.copy_(theirs)
    else:
        llm.model.load_state_dict(other.state_dict())
    assert [cached_tokens(llm, prompt(300, seed), other) for seed in (1, 0, 1)] == [0, 0, 299]
    drain(llm)


@pytest.mark.parametrize("kv_type", ["Q4_0", "Q8_0"])
def test_a_question_on_a_loaded_document_does_not_depend_on_those_before(kv_type, device, tmp_path):
    llm = engine(kv_type=kv_type, budget=200, device=device, enable_cpu_offload=True, num_gpu_blocks=0)
    document = llm.load_prefix(saved(tmp_path / "a.skv", "llama", prompt(700), device, kv_type=kv_type))

    def ask(question):
        request = llm._engine.new_request(document + question, SamplingParams(0, 5, logprobs=0), max_cached=700)
        return [output.logprobs for output in llm._run([request], False)[0]]

    first = ask(prompt(9))
    ask(prompt(400))
    assert ask(prompt(9)) == first


def test_questions_on_a_document_with_exact_rows_go_on_when_the_cache_is_full(tmp_path):
    llm = engine(kv_type="Q4_0", num_kvcache_blocks=4)
    document = llm.load_prefix(saved(tmp_path / "a.skv", "llama", prompt(300), kv_type="Q4_0"))
    seen = [outputs(llm, document + prompt(70, seed), greedy(2))[-1] for seed in range(6)]
    assert [(x.cached_tokens, x.finish_reason) for x in seen] == [(300, "length")] * 6


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize(("theirs", "ours"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_a_hybrids_file_loads_into_a_model_of_another_dtype(family, theirs, ours, device, tmp_path):
    def model_in(dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder(family), dtype=dtype, attn_implementation="sparse_kv"
        ).to(device)

    ids, path, maker = torch.tensor([prompt(90)], device=device), tmp_path / "a.skv", model_in(theirs)
    models.logits(maker, ids[:, :89], cache := SparseCache(maker.config))
    cache.save(path, token_ids=ids[:, :89])
    wanted, model = models.logits(stock_model(family), ids.cpu())[0, -1].log_softmax(-1), model_in(ours)
    got = models.logits(model, ids[:, 89:], SparseCache.load(path, model))[0, -1].float().log_softmax(-1)
    rounded = models.logits(model_in(torch.bfloat16), ids)[0, -1].float().log_softmax(-1)
    noise = (rounded.cpu() - wanted).abs().max()  # of bfloat16 alone
    assert (got.cpu() - wanted).abs().max() < 2 * noise
    llm = engine(family, dtype=ours, kv_type="Q8_0", device=device)
    llm.load_prefix(path)
    llm.add_request(prompt(20), greedy(9))
    first, *_ = outputs(llm, prompt(90), greedy(5, logprobs=0))
    assert first.cached_tokens == 89 and abs(first.logprobs[0].logprob - wanted[first.token_ids[0]]) < 2 * noise


@pytest.mark.parametrize("fields", [{}, {"budget": 128}])
def test_a_preempted_request_goes_on_where_it_stood(fields, device):
    llm = exact_engine(device=device, max_model_len=600, **fields)
    wanted = outputs(llm, prompt(500), greedy(12))
    llm.reset_prefix_cache()
    scheduler, seen = llm._engine.scheduler, []
    number = llm.add_request(prompt(500), greedy(12), on_output=seen.append)
    for _ in range(5):
        llm.step()
    request = scheduler.running[number]
    scheduler.remove(number)
    scheduler.cache.gpu._retained.clear()  # as when its GPU state has had to make room
    scheduler.add(request)
    drain(llm)
    assert [x.token_ids for x in seen] == [x.token_ids for x in wanted]


def test_a_prompt_of_several_steps_overtakes_a_far_longer_one():
    llm = engine(max_num_batched_tokens=256, max_model_len=8192)
    llm.add_request(prompt(8000), greedy(1)), llm.step()
    short = llm.add_request(prompt(500), greedy(1))
    finished = dict(pair for _ in range(4) for pair in llm.step()[0])
    assert_stock("llama", [prompt(500)], [finished[short]])


def test_weights_that_change_while_a_request_waits_leave_no_stale_prefix():
    llm, other = engine(max_num_seqs=1), build("llama", initializer_range=0.1)
    llm.add_request(prompt(300), greedy(2))
    waiting = llm.add_request(prompt(300) + prompt(5), greedy(3))
    llm.step()
    llm.model.load_state_dict(other.state_dict())
    assert_stock(other, [prompt(300) + prompt(5)], [drain(llm)[waiting]])
