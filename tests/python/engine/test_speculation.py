"""Drafts in the engine: what is drafted, and that no answer depends on it."""

import contextlib
import random
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines import assert_stock, config_engine, drain, engine, exact_engine, greedy, outputs, prompt, run, worker
from sparse_kv import SamplingParams
from sparse_kv.engine.commands import Reject
from sparse_kv.engine.drafter import MAX_MATCH, MIN_MATCH, PromptLookup, cut, draft_lengths
from sparse_kv.engine.memory_plan import STATE_COPIES
from sparse_kv.models.flat_state import FlatState

SPARSE = {"budget": 100, "kv_type": "Q8_0", "enable_cpu_offload": True}


@contextlib.contextmanager
def drafting(answers, lengths, wrong=0.2, instead=None):
    """Drafts the known answers, which are by prompt length, with some tokens wrong. Yields how each draft fared."""
    rng, fared = random.Random(0), []

    def draft(self, output, room):
        right = answers[self._prompt_length][len(output) :] + [7] * 16
        count = max(0, min(room, rng.choice(lengths)))
        return cut([instead or 2 + x % 254 if rng.random() < wrong else x for x in right[:count]], self._most)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PromptLookup, "draft", draft)
        patch.setattr(PromptLookup, "record", lambda _, drafted, accepted, length: fared.append((drafted, accepted)))
        yield fared


def ids_of(seen):
    return [token for output in seen for token in output.token_ids]


def assert_mixed(fared):
    assert {accepted == drafted for drafted, accepted in fared} == {True, False}
    assert any(0 < accepted < drafted for drafted, accepted in fared)


def looked_up(tokens, count):
    """What follows the latest of the longest earlier matches."""

    def match(end):
        return next((n for n in range(MAX_MATCH) if n > end or tokens[end - n] != tokens[-1 - n]), MAX_MATCH)

    length, end = max((match(end), end) for end in range(len(tokens) - 1))
    return (tokens[end + 1 :] * count)[:count] if length >= MIN_MATCH else []


@given(st.integers(0, 2**32), st.sampled_from([[1, 2], [3, 4, 5], [0, 65536, 131072]]), st.integers(1, 90))
def test_a_draft_is_what_followed_the_longest_match(seed, alphabet, known):
    tokens = random.Random(seed).choices(alphabet, k=known + 40)
    drafter = PromptLookup(np.array(tokens[:known], np.int32), 15)
    for end in range(known + 1, len(tokens), 3):
        assert drafter.draft(tokens[known:end], 99) == cut(looked_up(tokens[:end], 3), 15)


def test_the_index_follows_a_long_answer():
    output = random.Random(0).choices(range(50_000), k=12_000)
    drafter = PromptLookup(np.array([1, 2], np.int32), 3)
    assert not any(drafter.draft(output[:end], 3) for end in range(1, len(output), 97))
    assert drafter.draft(output + output[4095:4101], 3) == output[4101:4104]


@pytest.mark.parametrize(("most", "lengths"), [(0, []), (1, [1]), (2, [1, 2]), (4, [1, 3, 4]), (15, [1, 3, 7, 15])])
def test_drafts_have_few_lengths(most, lengths):
    assert draft_lengths(most) == lengths


@pytest.mark.parametrize(("accepts", "drafted"), [(True, [3, 7, 15, 15, 15]), (False, [3] * 5)])
def test_drafts_grow_while_they_are_accepted_and_pause_while_they_fail(accepts, drafted):
    text = list(range(1000))
    drafter, end, seen = PromptLookup(np.array(text, np.int32), 15), 5, []
    while end < 300:
        if count := len(drafter.draft(text[:end], 99)):
            seen.append(count)
            drafter.record(count, count * accepts, end + count * accepts + 1)
        end += count * accepts + 1
    assert (seen[:5] if accepts else seen) == drafted


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "qwen3_5_text", "qwen3_moe"])
def test_rejected_drafts_leave_no_trace(family, device):
    llm, ids = exact_engine(family, speculative_tokens=7, device=device), prompt(230)
    with drafting({230: []}, [0]):
        (want,) = run(llm, [ids], 60)
    llm.reset_prefix_cache()
    with drafting({230: want}, [1, 3, 7]) as fared:
        assert run(llm, [ids], 60) == [want]
    assert_mixed(fared)
    longer = ids + want + prompt(5)
    seen = outputs(llm, longer, greedy(4))
    assert seen[-1].cached_tokens == 289
    assert_stock(family, [ids, longer], [want, ids_of(seen)])


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.5},
        {"temperature": 0.8, "seed": 5, "top_p": 0.9, "frequency_penalty": 0.7, "presence_penalty": 0.5},
    ],
)
@pytest.mark.parametrize("fields", [SPARSE | {"kv_type": "FP32"}, {"sparse_policy": "QUEST", "sparse_topk_blocks": 1}])
def test_sparse_answers_and_their_log_probabilities_do_not_change(fields, params, device):
    ids, params = prompt(1390), SamplingParams(max_tokens=50, logprobs=1, **params)
    want = outputs(config_engine(device=device, **fields), ids, params)
    with drafting({1390: ids_of(want)}, [1, 3, 7]) as fared:
        got = outputs(config_engine(device=device, speculative_tokens=7, **fields), ids, params)
    assert_mixed(fared)
    assert [(x.token_ids, x.text, x.computed_tokens) for x in got] == [
        (x.token_ids, x.text, x.computed_tokens) for x in want
    ]
    assert [x.logprobs[0].logprob for x in got] == pytest.approx([x.logprobs[0].logprob for x in want], abs=0.02)


def test_rejecting_a_draft_needs_no_more_recurrent_states_than_the_plan_has(device, monkeypatch):
    llm, ids = exact_engine("qwen3_5_text", speculative_tokens=3, device=device), prompt(20)
    with drafting({20: []}, [0]):
        (want,) = run(llm, [ids], 30)
    llm.reset_prefix_cache()
    clone, copies, counts = FlatState.clone, [], []

    def counted(state):
        copies.append(weakref.ref((copy := clone(state)).data))
        counts.append(sum(each() is not None for each in copies))
        return copy

    monkeypatch.setattr(FlatState, "clone", counted)
    with drafting({20: want}, [3]) as fared:
        assert run(llm, [ids], 30) == [want]
    assert_mixed(fared)
    assert max(counts) == STATE_COPIES - 1  # beside the one that the model computes in


def test_a_failure_after_a_step_is_raised_and_does_not_repeat_the_step(monkeypatch):
    llm = exact_engine("qwen3_5_text", speculative_tokens=3)
    apply = worker(llm).apply

    def short(command):
        if isinstance(command, Reject):
            raise MemoryError("none left")
        return apply(command)

    monkeypatch.setattr(worker(llm), "apply", short)
    with drafting({20: []}, [3]), pytest.raises(MemoryError, match="none left"):
        run(llm, [prompt(20)], 10)


def test_drafts_run_beside_each_other():
    prompts = [prompt(40), prompt(250), prompt(700)]
    want = run(engine("lfm2"), prompts, [30, 20, 40])
    with drafting(dict(zip(map(len, prompts), want, strict=True)), [0, 1, 3]) as fared:
        assert run(engine("lfm2", speculative_tokens=3), prompts, [30, 20, 40]) == want
    assert_mixed(fared)


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("end", ["stop", "eos", "max_tokens"])
def test_nothing_follows_an_end_inside_a_step(end, length):
    ids = prompt(300)
    (full,) = run(engine(), [ids], 20)
    fields = {"eos": full[7]} if end == "eos" else {}
    params = greedy(
        8 if end == "max_tokens" else 20, stop="".join(chr(0x100 + x) for x in full[6:8]) if end == "stop" else None
    )
    want, llm = outputs(engine(**fields), ids, params), engine(speculative_tokens=4, **fields)
    with drafting({300: full}, [length], wrong=0) as fared:
        got = outputs(llm, ids, params)
    assert fared and ids_of(got) == full[:8]
    assert [(x.text, x.finish_reason, x.stop_string) for x in got] == [
        (x.text, x.finish_reason, x.stop_string) for x in want
    ]
    assert [sequence.stored_length() for sequence in worker(llm).sequences.values()] == [307]


def test_a_repeating_answer_takes_few_steps_and_step_counts_its_tokens():
    llm, counts = engine(speculative_tokens=15), []
    llm.model.lm_head.weight.data[:] = 0
    llm.add_request(prompt(20), greedy(100))
    while not llm.is_finished():
        counts.append(llm.step()[1])
    assert counts[0] == 20 and sum(counts[1:]) == -99 and len(counts) < 20


def test_a_draft_that_cannot_be_stored_does_not_fail_its_request():
    llm, ids = engine(speculative_tokens=3), prompt(30)
    (want,) = run(engine(), [ids], 10)
    unused = next(token for token in range(2, 256) if token not in ids + want)
    llm.model.get_input_embeddings().weight.data[unused] = float("nan")
    with drafting({30: [unused] * 20}, [3], wrong=0):
        number = llm.add_request(ids, greedy(10))
        assert drain(llm) == {number: want}


@pytest.mark.parametrize("field", [{"speculative_tokens": -1}, {"speculative_tokens": 64}, {"extend_tokens": 0}])
def test_bad_sizes_are_named(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        engine(**field)
