"""The scheduler, the prefix cache and its index, without a model."""

import cProfile
import pstats
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines import greedy, prompt
from sparse_kv.engine.commands import DropCheckpoint, Fork, MoveGpuState, Retire, Trim
from sparse_kv.engine.memory_plan import MemoryPlan
from sparse_kv.engine.prefix_cache import PrefixCache
from sparse_kv.engine.radix_tree import Match, RadixTree
from sparse_kv.engine.request import Request
from sparse_kv.engine.scheduler import Scheduler


class Simulation:
    """A scheduler, and a worker whose sequences are lists of tokens."""

    def __init__(self, plan, max_tokens, *state_bytes):
        self.scheduler, self.count = Scheduler(PrefixCache(plan, *state_bytes), max_tokens), 0
        self.cache, self.held, self.checkpoints, self.moves = self.scheduler.cache, {}, {}, []

    def add(self, tokens, count=1, **options):
        self.count += 1
        self.scheduler.add(request := Request(self.count, np.array(tokens, np.int32), greedy(9), count, **options))
        return request

    def apply(self):
        while self.cache.commands:
            match self.cache.commands.popleft():
                case Fork(key, source, length):
                    assert len(self.held.get(source, [])) >= length
                    self.held[key] = self.held.get(source, [])[:length]
                    self.checkpoints[key] = {at for at in self.checkpoints.get(source, ()) if at <= length}
                    assert length in {0, *self.checkpoints[key]} or not self.cache.plan.checkpoint_interval
                case Retire(key, _):
                    self.checkpoints[key].add(len(self.held[key]))
                case Trim(key, length, _):
                    assert len(self.held[key]) >= length
                    self.held[key] = self.held[key][:length]
                    self.checkpoints[key] = {at for at in self.checkpoints[key] if at <= length}
                case DropCheckpoint(key, length):
                    self.checkpoints[key].remove(length)
                case MoveGpuState(source, target, length):
                    assert target is None or self.held[source][:length] == self.held[target][:length]
                    self.moves.append((source, target, length))

    def step(self):
        self.scheduler.admit()
        chunks = self.scheduler.schedule()
        self.apply()
        for chunk in chunks:
            request, key = self.scheduler.running[chunk.request_id], chunk.sequence_id
            self.held[key] += chunk.token_ids
            self.checkpoints[key].update(chunk.checkpoints)
            assert self.held[key] == request.tokens(0, chunk.end).tolist()
            assert chunk.end <= self.cache.plan.block_size * len(chunk.blocks)
            self.scheduler.update(request, chunk.end, chunk.checkpoints)
            if chunk.end == len(request):
                request.append(7)
            if len(request.output) == request.max_tokens:
                self.scheduler.remove(request.id)
        return chunks

    def run(self, tokens=None, count=1, **options):
        request = None if tokens is None else self.add(tokens, count, **options)
        while self.scheduler.waiting or self.scheduler.running:
            assert self.step()
        self.apply()
        return request


def shared_length(a, b):
    return max(count for count in range(min(len(a), len(b)) + 1) if a[:count] == b[:count])


TOKENS = st.lists(st.integers(0, 2), max_size=12)


@given(st.lists(st.tuples(st.sampled_from("aetm"), st.integers(0, 3), st.integers(0, 12), TOKENS), max_size=40), TOKENS)
def test_the_tree_finds_what_a_search_of_every_sequence_finds(operations, query):
    tree, held, marks = RadixTree(), {}, {}
    for kind, key, length, tokens in operations:
        if key not in held:
            source = max(held, default=None) if kind == "a" else None
            held[key] = held.get(source, [])[:length]
            marks[key] = {at for at in marks.get(source, ()) if at <= length}
            tree.add(key, Match(len(held[key]), source))
        elif kind == "t":
            tree.truncate(key, length := min(length, len(held[key])))
            held[key], marks[key] = held[key][:length], {at for at in marks[key] if at <= length}
            if not length:
                del held[key], marks[key]
        elif kind == "m" and 0 < length <= len(held[key]):
            tree.mark(key, length, length not in marks[key])
            marks[key] ^= {length}
        else:
            tree.extend(key, np.array(tokens, np.int32))
            held[key] += tokens
        for wanted in (query, *held.values()):
            shared = {each: shared_length(own, wanted) for each, own in held.items()}
            longest, marked = tree.match(np.array(wanted, np.int32))
            assert longest.length == max(shared.values(), default=0) == shared.get(longest.key, 0)
            assert marked.length == max((at for x in held for at in marks[x] if at <= shared[x]), default=0)
            assert not marked.length or marked.length in marks[marked.key]


@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(1, 700), st.integers(1, 5), st.integers(0, 30), st.booleans()),
        max_size=12,
    ),
    st.sampled_from([0, 256]),
)
def test_the_scheduler_finishes_everything_within_its_blocks(jobs, interval):
    simulation = Simulation(
        MemoryPlan(256, 6, 3, checkpoint_interval=interval, gpu_state_budget=1500), 190, lambda x: x
    )
    scheduler, prefixes = simulation.scheduler, simulation.cache.prefixes
    requests = [simulation.add(prompt(700, seed)[:length], count, reserve=x) for seed, length, count, _, x in jobs]
    for step in range(200):
        for request in (request for request, job in zip(requests, jobs, strict=True) if job[3] == step):
            scheduler.remove(request.id)
        chunks = simulation.step()
        assert sum(len(chunk.token_ids) for chunk in chunks) <= 190 and len(chunks) <= 3
        assert len({block for prefix in prefixes.values() for block in prefix.blocks}) <= 6
        assert len({name for prefix in prefixes.values() for name in prefix.checkpoints.values()}) <= 16
        assert chunks or not (scheduler.waiting or scheduler.running)
    assert not (scheduler.waiting or scheduler.running)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 100), st.booleans()), max_size=6), st.sampled_from([0, 16]))
def test_answers_that_outgrow_the_blocks_together_all_finish(jobs, interval):
    simulation = Simulation(MemoryPlan(16, 10, 6, checkpoint_interval=interval), 50)
    requests = [simulation.add(prompt(100, seed)[:length], 60, reserve=reserve) for seed, length, reserve in jobs]
    simulation.run()
    assert [len(request.output) for request in requests] == [60] * len(jobs)


def test_the_work_grows_linearly_with_requests_that_share_a_prefix():
    def calls(count):
        simulation, profile = Simulation(MemoryPlan(256, 1000, 64), 4096), cProfile.Profile()
        for number in range(count):
            simulation.add([*prompt(64), *divmod(number, 64), *prompt(70, number)], 2)
        profile.runcall(simulation.run)
        return pstats.Stats(profile).total_calls

    assert calls(4000) < 12 * calls(400)


def test_a_start_looks_only_at_the_sequences_that_have_gpu_state():
    class Counted(dict):
        looks = 0

        def __contains__(self, key):
            self.looks += 1
            return super().__contains__(key)

    tree, retained = RadixTree(), Counted({3: None})
    for key in range(1000):
        tree.add(key, Match())
        tree.extend(key, np.int32([1, 2, 10 + key]))
    assert tree.closest(999, retained) == Match(2, 3) and retained.looks < 10


def test_questions_on_a_long_document_hold_its_tokens_once():
    scheduler = Scheduler(PrefixCache(MemoryPlan(1024, 2000, 4)), 2**21)
    document = np.random.default_rng(0).integers(2, 256, 10**6, np.int32)
    tracemalloc.start()
    for number in range(50):
        scheduler.add(request := Request(number, np.append(document, np.int32([256 + number, 5])), greedy(1), 1))
        assert scheduler.admit() == [request] and request.cached_tokens == 10**6 * bool(number)
        scheduler.update(request, len(request), ())
        scheduler.remove(number)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(scheduler.cache.prefixes) == 50 and held < 2.5 * document.nbytes


@pytest.mark.parametrize("interval", [0, 256])
def test_small_requests_do_not_push_out_a_document_but_other_documents_do(interval):
    simulation = Simulation(MemoryPlan(1024, 32, 4, 128, interval), 1024)
    simulation.run(prompt(8000))
    for number in range(500):
        simulation.run(prompt(70, number), 3)
    assert simulation.run([*prompt(8000), 1]).cached_tokens == 8000
    for number in range(1, 9):
        simulation.run(prompt(8000, number))
    assert simulation.run([*prompt(8000, 8), 1]).cached_tokens == 8000
    assert simulation.run([*prompt(8000), 1]).cached_tokens == 0


@pytest.mark.parametrize("interval", [0, 256])
@pytest.mark.parametrize("together", [False, True])
def test_a_repeat_keeps_nothing_more(interval, together):
    simulation = Simulation(MemoryPlan(256, 8, 40, checkpoint_interval=interval), 1024)
    for _ in range(40):
        (simulation.add if together else simulation.run)(prompt(513), 2)
    simulation.run()
    assert len(simulation.cache.prefixes) == 1 == sum(map(bool, simulation.held.values()))


def test_a_long_conversation_keeps_few_checkpoints_and_its_latest():
    simulation, tokens = Simulation(MemoryPlan(256, 100, 4, 100, 4096), 1024), prompt(3000)
    for turn in range(30):
        request = simulation.run(tokens, 3)
        assert request.cached_tokens == (len(tokens) - 21 if turn else 0)
        tokens = [*tokens, *request.output, *prompt(20, turn)]
    (prefix,) = simulation.cache.prefixes.values()
    assert len(prefix.checkpoints) <= 9 and 3002 in prefix.checkpoints


def test_the_gpu_state_follows_a_document_and_not_a_request_that_shares_little():
    simulation = Simulation(MemoryPlan(256, 100, 4, gpu_state_budget=5000), 4096, lambda tokens: tokens)
    for tokens in (prompt(2000), prompt(2000)[:100] + prompt(9), prompt(2000) + prompt(5), prompt(2000) + prompt(6)):
        simulation.run(tokens)
    assert simulation.moves == [(0, 2, 2000), (2, 3, 2000)]
    simulation.run(prompt(4000))
    assert Counter(target for _, target, _ in simulation.moves[2:]) == {None: 2}
