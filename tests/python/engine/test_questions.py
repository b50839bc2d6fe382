"""Short prompts on a cached prefix, which the engine reads by an extend step, and what `auto` reads sparsely."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import models
from engines import config_engine, drain, engine, folder, greedy, outputs, prompt, run, stock_model, worker
from sparse_kv import SparseCache
from sparse_kv.core.options import BY_LENGTH, CacheOptions
from sparse_kv.engine import cost
from sparse_kv.gpu.sizes import candidates
from sparse_kv.models.loader import load_model
from sparse_kv.models.spec import ModelSpec
from sparse_kv.policies import sketch_prefill

SPARSE = {"budget": 64, "kv_type": "FP32", "enable_cpu_offload": True, "extend_tokens": 40}
DOCUMENT = prompt(1024)


@pytest.fixture(autouse=True)
def unfused(monkeypatch):
    """What is compared must round alike, since a last bit can change which rows are chosen."""
    monkeypatch.setattr("sparse_kv.models.fusion.Fusion.applies", lambda _: False)


def asked(llm, question, count=6):
    return outputs(llm, DOCUMENT + question, greedy(count, logprobs=0))


def with_document(family="llama", **fields):
    llm = config_engine(family, **SPARSE | fields)
    run(llm, [DOCUMENT], 1)
    return llm


def logprobs(seen):
    return [each.logprob for output in seen for each in output.logprobs]


def test_one_new_token_is_sparse_unless_its_prompt_has_come_before():
    llm, modes = with_document(), []
    for _ in range(2):
        with mock.patch.object(worker(llm).backend, "plan", wraps=worker(llm).backend.plan) as plan:
            asked(llm, [7], 1)
        modes.append(plan.call_args.args[0].entries[0].mode.name)
    assert modes[0] != "PREFILL" == modes[1]


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "qwen3_5_text", "qwen3_moe"])
def test_a_question_is_read_as_sparse_cache_reads_it(family, device):
    llm = with_document(family, device=device)
    model = load_model(folder(family), llm.model.config, device, torch.float32)
    for length in (17, 40, 23):
        seen, cache = (
            asked(llm, prompt(length)),
            SparseCache(model.config, 64, "FP32", block_size=256, extend_tokens=40),
        )
        answer = [token for output in seen for token in output.token_ids]
        calls = [DOCUMENT, prompt(length), *([token] for token in answer[:-1])]
        want = [models.logits(model, torch.tensor([ids], device=device), cache)[0, -1].log_softmax(-1) for ids in calls]
        assert seen[-1].cached_tokens == 1024 and seen[-1].usage.prefill_density < 0.5
        assert logprobs(seen) == pytest.approx(
            [float(x[token]) for x, token in zip(want[1:], answer, strict=True)], abs=0.02
        )


def test_a_question_has_twice_the_default_budget_and_its_answer_has_the_default(device):
    llm, document, question = engine(kv_type="FP32", extend_tokens=128, device=device), prompt(8000), prompt(9)
    run(llm, [document], 1)
    seen = outputs(llm, document + question, greedy(2, logprobs=0))
    model, scores = load_model(folder("llama"), llm.model.config, device, torch.float32), {}
    for budget in (512, 1024):
        cache = SparseCache(model.config, budget, "FP32", block_size=256, extend_tokens=128)
        *_, last = (models.logits(model, torch.tensor([ids], device=device), cache) for ids in (document, question))
        scores[budget] = float(last[0, -1].log_softmax(-1)[seen[0].token_ids[0]])
    assert abs(logprobs(seen)[0] - scores[1024]) < min(0.02, abs(logprobs(seen)[0] - scores[512]))
    assert worker(llm).cache.options.attend_range(8010).tokens == 512 - 68


@given(st.integers(1, 2**21), st.integers(0, 2**16))
def test_a_gpu_has_room_for_the_candidates_of_any_earlier_question_or_decode(length, more):
    options = CacheOptions(256, "Q8_0", "SKETCH", "SEPARATE", budget=BY_LENGTH, wide_extend=True)
    decode, question = (options.attend_range(length, extend=x) for x in (False, True))
    assert candidates(options, length + more) >= min(length, max(decode.candidates, question.candidates))
    assert question.tokens == decode.tokens or length < 65536


@pytest.mark.parametrize(
    ("fields", "length"),
    [({}, 41), ({"extend_tokens": 1}, 1), ({"budget": None}, 20), ({"max_num_batched_tokens": 32}, 36)],
)
def test_other_prompts_are_read_densely(fields, length):
    assert asked(with_document(**fields), prompt(length))[-1].usage.prefill_density == 1


def test_a_question_on_a_prefix_from_disk_is_an_extend_step_too(tmp_path):
    with_document(cache_dir=tmp_path).exit()
    last = asked(config_engine(cache_dir=tmp_path, **SPARSE), prompt(9))[-1]
    assert last.cached_tokens == 1024 and last.usage.prefill_density < 0.5
    assert asked(config_engine(cache_dir=tmp_path, **SPARSE | {"extend_tokens": 1}), prompt(9))[-1].cached_tokens == 0


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_questions_run_beside_decodes_and_prefills(family, device):
    prompts = [prompt(50), DOCUMENT + prompt(1), DOCUMENT + prompt(30), prompt(300)]
    want = [run(with_document(family, device=device), [ids], 9)[0] for ids in prompts]
    llm = with_document(family, device=device)
    numbers = [llm.add_request(prompts[0], greedy(9))]
    llm.step()
    numbers += [llm.add_request(ids, greedy(9)) for ids in prompts[1:]]
    assert llm.step()[1] == 331
    assert drain(llm) == dict(zip(numbers, want, strict=True))


def densities(llm, *prompts):
    return [outputs(llm, ids, greedy(2))[-1].usage.prefill_density for ids in prompts]


@pytest.fixture
def slow_machine(monkeypatch):
    """The tiny model's dense attention takes a second for 100,000 pairs of a query and a key."""
    shape = ModelSpec.of(stock_model().config).shape
    speed = 1e5 * 4 * shape.layers * shape.q_heads * shape.head_dim
    monkeypatch.setattr(cost, "operations_per_second", lambda *_: speed)


def test_auto_reads_a_question_sparsely_only_where_the_dense_one_is_a_wait(slow_machine):
    llm = engine(budget=32, extend_tokens="auto")
    run(llm, [DOCUMENT], 1)
    quick, slow, long = densities(llm, *(DOCUMENT + prompt(length) for length in (20, 30, 129)))
    assert quick == long == 1 and slow < 0.1


def test_auto_reads_a_prompt_sparsely_only_where_the_dense_reading_is_a_wait(slow_machine, monkeypatch):
    monkeypatch.setattr(sketch_prefill, "SAMPLES_FACTOR", 0.1)
    monkeypatch.setitem(sketch_prefill.SketchPrefillPolicy._min_lengths, "cpu", 0)
    quick, slow, follow_up = densities(engine(prefill="auto"), prompt(3400), prompt(3500), prompt(3500) + prompt(600))
    assert quick == follow_up == 1 > slow


def test_on_this_machine_auto_leaves_short_work_dense(device):
    llm = engine(budget=32, extend_tokens="auto", prefill="auto", device=device)
    assert densities(llm, DOCUMENT * 5, DOCUMENT * 5 + prompt(30)) == [1, 1]


def test_auto_finds_what_the_defaults_stored_and_not_the_other_way_round(tmp_path):
    auto = {"cache_dir": tmp_path, "extend_tokens": "auto", "prefill": "auto"}
    for options, ids in (({"cache_dir": tmp_path}, DOCUMENT), (auto, prompt(900))):
        run(llm := engine(**options), [ids], 1)
        llm.exit()
    assert asked(engine(**auto), prompt(9))[-1].cached_tokens == 1024
    assert outputs(engine(cache_dir=tmp_path), prompt(900), greedy(1))[-1].cached_tokens == 0


@pytest.mark.parametrize("value", ["dense", "0", 1025])
def test_a_bad_extend_tokens_is_named(value):
    with pytest.raises(ValueError, match="extend_tokens is"):
        engine(extend_tokens=value)
