"""Clients that share an engine: their turns, their next prompts on hybrids, and their salts."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.test_scheduler import Simulation
from engines import assert_stock, drain, engine, greedy, prompt
from sparse_kv.engine.memory_plan import MemoryPlan
from sparse_kv.engine.request import CacheSalt


def taking_turns(*plan, **fields):
    simulation = Simulation(MemoryPlan(*plan, **fields), 1024)
    simulation.scheduler.turn_steps = 10
    return simulation


def answer(llm, ids, count=2, **options):
    """Runs a request as the server makes it, and returns it."""
    llm._run([request := llm._engine.new_request(ids, greedy(count), reserve=False, **options)], False)
    return request


@pytest.mark.parametrize("interval", [0, 256])
def test_endless_answers_take_turns_and_compute_nothing_twice(interval):
    simulation = taking_turns(256, 100, 4, checkpoints=100, checkpoint_interval=interval)
    requests = [simulation.add(prompt(70, seed), 10**4, reserve=False) for seed in range(6)]
    computed = sum(len(chunk.token_ids) for _ in range(120) for chunk in simulation.step())
    assert computed == sum(request.computed for request in requests)
    assert all(60 <= len(request.output) <= 100 and not request.cached_tokens for request in requests)


def test_there_are_no_turns_between_requests_that_would_evict_each_other():
    simulation = taking_turns(256, 5, 1)
    first, second = (simulation.add(prompt(700, seed), 50, reserve=False) for seed in range(2))
    for _ in range(50):
        simulation.step()
    assert (len(first.output), second.computed) == (50, 0)


def test_short_requests_pass_one_that_waits_for_memory_but_only_while_earlier_ones_run():
    simulation = taking_turns(256, 5, 4)
    first, large, short = (simulation.add(prompt(n), 20, reserve=False) for n in (700, 1100, 9))
    simulation.step()
    assert first.output and short.output and not large.computed
    simulation.scheduler.remove(first.id)
    late = simulation.add(prompt(10), reserve=False)
    while not large.computed:
        assert not late.computed and simulation.step()


def test_a_prompt_that_fits_a_step_is_not_cut_to_fill_one():
    simulation = taking_turns(256, 100, 4)
    simulation.scheduler.prompt_tokens = 100
    for length in (60, 61, 62):
        simulation.add(prompt(length))
    assert [[len(chunk.token_ids) for chunk in simulation.step()] for _ in range(3)] == [[60], [61], [62]]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 150), st.sampled_from("-ab")), max_size=7), st.booleans())
def test_with_turns_and_salts_every_answer_finishes_from_its_own_tokens(jobs, hybrid):
    simulation = taking_turns(16, 24, 2, checkpoint_interval=16 * hybrid)
    salts = {"-": None, "a": CacheSalt("a"), "b": CacheSalt("b", 70)}
    requests = [simulation.add(prompt(150, seed)[:n], 40, reserve=False, salt=salts[x]) for seed, n, x in jobs]
    simulation.run()
    assert [len(request.output) for request in requests] == [40] * len(jobs)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_answers_that_take_turns_are_the_stock_models(family):
    llm, prompts, seen = engine(family, max_num_seqs=1, kv_type="FP32"), [prompt(70), prompt(80)], []
    llm._engine.scheduler.turn_steps = 3
    numbers = [llm.add_request(ids, greedy(8), on_output=seen.append) for ids in prompts]
    finished = drain(llm)
    assert [output.request_id for output in seen[:7]] == [0, 0, 0, 1, 1, 1, 0]
    assert_stock(family, prompts, [finished[number] for number in numbers])


@pytest.fixture(scope="module", params=["qwen3_5_text", "gemma4_text"])
def hybrid(request):
    """With checkpoints as far apart as the large states of real models make them."""
    with engine(request.param) as llm:
        cache = llm._engine.scheduler.cache
        cache.plan = dataclasses.replace(cache.plan, checkpoint_interval=32768)
        yield llm


def test_another_question_in_the_same_message_reads_little_of_the_document_again(hybrid):
    for seed, (length, most) in enumerate([(20, 256), (600, 1024)]):
        first, second = (prompt(1200, seed) + prompt(length, question) for question in range(2))
        answer(hybrid, first, boundaries=[len(first) - 5])
        assert answer(hybrid, second, boundaries=[len(second) - 5]).cached_tokens >= 1200 - most


def test_a_tool_loop_without_message_ends_reads_each_result_once(hybrid):
    """As in Gemma 4's template: results lie inside the model's turn, and a thought is opened that is not sent back."""
    history, thought = prompt(100, 9), [1, 1, 1]
    for step in range(4):
        read = len(history)
        history = history + prompt(150, step)
        assert answer(hybrid, history + thought, boundaries=[100]).cached_tokens >= (read - 16) * bool(step)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_salts_keep_prefixes_apart_in_memory_and_on_disk(family, tmp_path):
    ids, salts = prompt(300), [CacheSalt("mine"), None, CacheSalt("yours")]
    with engine(family, cache_dir=tmp_path) as llm:
        first = [answer(llm, ids, salt=salt) for salt in salts[:2]]
        again = answer(llm, ids, salt=salts[0])
    with engine(family, cache_dir=tmp_path) as llm:
        later = [answer(llm, ids, salt=salt) for salt in salts[::-1]]
    requests = [*first, again, *later]
    assert [(x.cached_tokens, x.matched_tokens) for x in requests] == [(n, n) for n in (0, 0, 299, 0, 299, 299)]
    assert_stock(family, [ids] * 6, [request.output for request in requests])
    assert not any(b"mine" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_prompt_does_not_follow_a_running_one_under_another_salt():
    simulation = Simulation(MemoryPlan(256, 100, 4), 100)
    requests = [simulation.add(prompt(300), salt=CacheSalt(text)) for text in "aba"]
    simulation.run()
    assert [request.cached_tokens for request in requests] == [0, 0, 299]
