"""Drafts from a model's MTP head, against transformers' MtpModel, and that no answer depends on them."""

import dataclasses
import functools
import itertools
import random
import shutil
import tempfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import engines
import gguf_files
from engines import greedy, outputs, prompt, run, worker
from mtp_heads import new_head, oracle_logits, stored_weights
from sparse_kv import SamplingParams, load
from sparse_kv.engine import worker as worker_module
from sparse_kv.engine.drafter import HEAD_COSTS, Drafter
from sparse_kv.engine.speculator import Speculator

DENSE, EXPERTS = "qwen3_5_text", "qwen3_5_moe_text"
EXACT = {"kv_type": None, "budget": "dense"}


def save_with(folder, family, weights):
    shutil.copytree(engines.folder(family), folder, dirs_exist_ok=True)
    path = f"{folder}/model.safetensors"
    save_file(load_file(path) | weights, path, {"format": "pt"})
    return str(folder)


@functools.cache
def _saved(family):
    folder, head = tempfile.TemporaryDirectory(), new_head(engines.stock_model(family))
    save_with(folder.name, family, stored_weights(head))
    return folder, head


def headed(family=DENSE, **options):
    return load(_saved(family)[0].name, **{"device": "cpu", "draft": "mtp"} | options)


@pytest.fixture
def drafts(monkeypatch):
    """The head's logits for each draft, by the length that the model has seen. The engine gets `script`'s tokens."""
    seen, draft, forward = Drafts(), Speculator.draft, Speculator._run

    def drafting(self, key, length, token_id, count):
        seen.latest = seen[length] = []
        tokens = draft(self, key, length, token_id, count)
        assert tokens == [int(x.argmax()) for x in seen.latest]
        return seen.script(length + 1, count) if seen.script else tokens

    def running(self, *args):
        logits = forward(self, *args)
        seen.latest += [x.float().cpu() for x in logits[-1:]]
        return logits

    monkeypatch.setattr(Speculator, "draft", drafting)
    monkeypatch.setattr(Speculator, "_run", running)
    return seen


class Drafts(dict):
    def __init__(self):
        self.script, self.latest = None, []

    def mostly(self, text):
        """Has the engine verify this text's tokens, of which 3, 0, 2 and 1 are right in turn."""
        right = itertools.cycle([3, 0, 2, 1])
        self.script = lambda at, count: [*text[at : at + next(right)], 0, 0, 0][:count]

    def assert_oracle(self, model, head, text, begin=0, atol=2e-3):
        assert self
        for length, logits in self.items():
            want = oracle_logits(model, head, text[: length + 1], len(logits), begin)
            torch.testing.assert_close(torch.stack(logits), want, atol=atol, rtol=0)
        self.clear()


@pytest.mark.parametrize("family", [DENSE, EXPERTS])
def test_the_heads_logits_are_the_oracles_after_any_acceptance_and_in_the_next_turn(family, drafts, device):
    ids, stock = prompt(250), (engines.stock_model(family), _saved(family)[1])
    (want,) = run(headed(family, draft="none", device=device, **EXACT), [ids], 30)
    llm = headed(family, device=device, **EXACT)
    drafts.mostly(ids + want)
    assert run(llm, [ids], 30) == [want]
    assert set(np.diff(list(drafts))) >= {1, 2, 3, 4}
    drafts.assert_oracle(*stock, ids + want)

    longer, drafts.script = ids + want + prompt(5), None
    seen = outputs(llm, longer, greedy(6))
    assert seen[-1].cached_tokens == 279
    drafts.assert_oracle(*stock, longer + [token for output in seen for token in output.token_ids])


def test_the_head_keeps_up_with_sequences_that_did_not_draft(drafts):
    llm, ids = headed(**EXACT), prompt(20)
    want = run(llm, [ids, *(prompt(9, seed) for seed in range(4))], [80, 72, 72, 72, 72])[0]
    assert min(drafts) > 90
    drafts.assert_oracle(engines.stock_model(DENSE), _saved(DENSE)[1], ids + want)


@pytest.mark.parametrize("apart", [None, "mtp-a-F32.gguf"])
@pytest.mark.parametrize("family", [DENSE, EXPERTS])
def test_a_gguf_files_head_is_the_same(family, apart, drafts, tmp_path):
    head, path = new_head(model := gguf_files.stock(family)), tmp_path / "a-Q8_0.gguf"
    if apart:
        gguf_files.write(path, family, "F32")
    gguf_files.write_with_head(tmp_path / apart if apart else path, family, head, alone=bool(apart))
    (answer,) = run(load(path, device="cpu", context=512, **EXACT), [ids := prompt(30)], 5)
    drafts.assert_oracle(model, head, ids + answer)


@pytest.mark.parametrize(
    ("write", "error", "cause"),
    [
        (lambda path: path.write_bytes(b"GGUF\3\0\0\0\1"), OSError, "mtp-a.gguf is damaged"),
        (lambda path: gguf_files.write(path, DENSE), ValueError, "mtp-a.gguf has no MTP head for the 2 layers"),
        (lambda path: None, ValueError, r"put its mtp-\*.gguf file beside it"),
    ],
)
def test_a_faulty_file_for_the_head_is_refused_if_asked_for_and_else_left_out(write, error, cause, tmp_path):
    path = gguf_files.write(tmp_path / "a.gguf", DENSE)
    write(tmp_path / "mtp-a.gguf")
    with pytest.raises(error, match=cause):
        load(path, device="cpu", context=512, draft="mtp")
    assert worker(load(path, device="cpu", context=512)).speculator is None


@pytest.mark.parametrize("params", [{"temperature": 0}, {"temperature": 0.8, "seed": 5, "presence_penalty": 0.5}])
def test_sparse_answers_do_not_change_and_the_heads_attention_is_sparse_too(params, drafts, device):
    ids, params = prompt(1390), SamplingParams(max_tokens=20, **params)
    options = {"kv_type": "FP32", "budget": 100, "device": device}
    want = headed(draft="none", **options).generate([ids], params, use_tqdm=False)[0]["token_ids"]
    drafts.mostly(ids + want)
    llm = headed(**options)
    assert llm.generate([ids], params, use_tqdm=False)[0]["token_ids"] == want
    (track,) = worker(llm).speculator.tracks.values()
    assert len(drafts) < 15 and 0 < track.rows.usage().attended_share < 0.3


@pytest.mark.parametrize("first", ["lookup", "mtp"])
def test_the_disk_tier_serves_whether_or_not_its_writer_had_a_head(first, drafts, tmp_path):
    ids, options = prompt(600), EXACT | {"cache_dir": tmp_path}
    (want,) = run(writer := headed(draft=first, **options), [ids], 6)
    writer.exit()
    drafts.clear()
    seen = outputs(headed(**options), ids, greedy(6))
    assert seen[-1].cached_tokens >= 512 and [token for output in seen for token in output.token_ids] == want
    drafts.assert_oracle(engines.stock_model(DENSE), _saved(DENSE)[1], ids + want, seen[-1].cached_tokens)


def test_a_draft_that_is_interrupted_halfway_leaves_no_trace(drafts):
    llm, ids, calls = headed(**EXACT), prompt(30), itertools.count()

    def interrupt(*_):
        if next(calls) == 2:  # after the prompt, and one drafted token
            raise KeyboardInterrupt

    worker(llm).speculator._runner.model.model.norm.register_forward_hook(interrupt)
    number = llm.add_request(ids, greedy(6))
    with pytest.raises(KeyboardInterrupt):
        engines.drain(llm)
    answer = engines.drain(llm)[number]
    drafts.assert_oracle(engines.stock_model(DENSE), _saved(DENSE)[1], ids + answer)


def test_dropped_prefixes_free_the_heads_rows_too():
    store = worker(llm := headed()).speculator.cache.store.native
    free = store.free_blocks()
    run(llm, [prompt(300), prompt(40)], 4)
    assert store.free_blocks() == free - 2
    llm.reset_prefix_cache()
    assert store.free_blocks() == free


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}])
def test_the_head_takes_the_models_format(options, drafts):
    (answer,) = run(llm := headed(**options), [ids := prompt(30)], 5)
    ours, its = (x.model.layers[-1].mlp.down_proj.weight for x in (worker(llm).speculator._runner.model, llm.model))
    assert (getattr(ours, "format", None), ours.dtype) == (getattr(its, "format", None), its.dtype)
    want = oracle_logits(engines.stock_model(DENSE), _saved(DENSE)[1], ids + answer[:1], 1)
    assert torch.cosine_similarity(drafts[30][0], want[0], 0) > 0.95


def test_a_head_that_fails_costs_only_its_drafts(tmp_path, caplog):
    weights = stored_weights(_saved(DENSE)[1])
    folder = save_with(tmp_path, DENSE, weights | {"mtp.fc.weight": weights["mtp.fc.weight"] * torch.nan})
    assert run(load(folder, device="cpu", draft="mtp"), [prompt(30)]) == run(engines.engine(DENSE), [prompt(30)])
    assert caplog.text.count("The MTP head failed") == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mtp.norm.weight": None}, "lacks mtp.norm.weight"),
        ({"mtp.fc.weight_scale": torch.ones(1)}, "mtp.fc.weight_scale, which"),
        ({"mtp.fc.weight": torch.ones(4, 4)}, r"is float32 \[4, 4\]"),
        ({"mtp.fc.weight": None}, "has no MTP head"),
    ],
)
def test_a_faulty_head_is_refused_if_asked_for_and_else_left_out(change, cause, tmp_path):
    weights = stored_weights(_saved(DENSE)[1]) | change
    folder = save_with(tmp_path, DENSE, {key: x for key, x in weights.items() if x is not None})
    with pytest.raises(ValueError, match=cause):
        load(folder, device="cpu", draft="mtp")
    assert worker(load(folder, device="cpu")).speculator is None


@pytest.mark.parametrize("off", [{"draft": "none"}, {"draft": "lookup"}, {"speculative_tokens": 0}])
def test_a_head_that_is_not_wanted_is_not_loaded(off):
    assert worker(headed(**off)).speculator is None


def test_the_defaults_draft_with_a_head_that_the_model_has(drafts, device):
    ids = prompt(30)
    assert run(load(_saved(DENSE)[0].name, device=device), [ids]) == run(headed(draft="none", device=device), [ids])
    assert drafts


@pytest.mark.parametrize("shortage", [{"draft_tokens": 0}, {"max_model_len": 256}, {"host_blocks": 1}, None])
def test_auto_leaves_out_a_head_that_would_cost_the_context_or_could_not_draft(shortage, monkeypatch, caplog):
    plan_memory, plain = worker_module.plan_memory, worker(headed(draft="lookup")).plan

    def short(options, profile):
        if profile.block_bytes == plain.block_bytes:
            return plan_memory(options, profile)
        if shortage is None:
            raise MemoryError("none left")
        return dataclasses.replace(plan_memory(options, profile), **shortage)

    monkeypatch.setattr(worker_module, "plan_memory", short)
    with caplog.at_level("INFO", "sparse_kv"):
        own = worker(llm := headed(draft="auto"))
    assert own.speculator is None and "MTP head is left out" in caplog.text
    assert (own.plan.max_model_len, own.plan.draft_tokens) == (plain.max_model_len, 15)
    assert run(llm, [prompt(300)]) == run(headed(draft="none"), [prompt(300)])


def simulate(text, known, chance, device="cuda"):
    """Drafts along a text, with a head that gets each token right by this chance. Returns each step's source."""
    rng, drafter = random.Random(0), Drafter(np.array(text[:known], np.int32), 15, head_cost=HEAD_COSTS[device])
    at, sources = known + 1, []

    def predict(count):
        sources[-1] = "head"
        return [x if rng.random() < chance else -1 for x in text[at : at + count]]

    while at < len(text) - 16:
        sources.append("lookup")
        if draft := drafter.draft(text[known:at], 99, predict):
            at += (accepted := next((i for i, x in enumerate(draft) if x != text[at + i]), len(draft)))
            drafter.record(len(draft), accepted, at + 1 - known)
        else:
            sources[-1] = None
        at += 1
    return sources


def test_quotations_are_looked_up_and_other_text_comes_from_the_head():
    document = list(range(1000))
    quoting, prose = (simulate(document + more, 1000, 0.75) for more in (document, list(range(1000, 2000))))
    assert quoting.count("lookup") > 0.9 * len(quoting) and len(quoting) < 80
    assert prose.count("head") > 0.9 * len(prose) and len(prose) < 420


def test_a_head_that_keeps_missing_backs_off():
    assert 0 < simulate(list(range(1000)), 10, 0.05).count("head") < 20


@pytest.mark.parametrize("device", HEAD_COSTS)
@pytest.mark.parametrize("chance", [0.2, 0.4, 0.5, 0.6, 0.8])
def test_a_head_costs_little_at_any_rate_of_acceptance_and_pays_at_a_high_one(chance, device):
    sources = simulate(list(range(4026)), 10, chance, device)
    steps = len(sources) + 3 * HEAD_COSTS[device] * sources.count("head")
    assert steps < 4000 * (0.85 if chance == 0.8 else 1.1)


def test_a_drafts_tokens_share_one_reading_of_a_recurrent_layers_weights(drafts):
    llm, calls = headed(), []
    mixer = next(x.linear_attn for x in llm.model.model.layers if hasattr(x, "linear_attn"))
    for each in (mixer.in_proj_qkv, mixer.out_proj):
        each.register_forward_hook(lambda _, given, __: calls.append(given[0].shape[1]))
    llm.add_request(prompt(30), greedy(9))
    llm.step()
    calls.clear()
    llm.step()
    assert calls == [4, 4]
