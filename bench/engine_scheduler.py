"""The scheduler's own time, with no model: for many short requests, and to admit a question on a long document."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import harness
from sparse_kv import SamplingParams
from sparse_kv.engine.memory_plan import MemoryPlan
from sparse_kv.engine.prefix_cache import PrefixCache
from sparse_kv.engine.request import Request
from sparse_kv.engine.scheduler import Scheduler

GREEDY = SamplingParams(temperature=0)
RANDOM = np.random.default_rng(0)


def tokens(count: int) -> np.ndarray:
    return RANDOM.integers(0, 100_000, count, np.int32)


def finish(scheduler: Scheduler) -> None:
    """Takes every request to its end, as the engine would."""
    while scheduler.waiting or scheduler.running:
        scheduler.admit()
        for chunk in scheduler.schedule():
            request = scheduler.running[chunk.request_id]
            scheduler.update(request, chunk.end, chunk.checkpoints)
            if chunk.end == len(request):
                request.append(0)
            if len(request.output) == request.max_tokens:
                scheduler.remove(request.id)
        scheduler.cache.commands.clear()


def many_requests(count: int) -> float:
    """Seconds for requests that share 64 tokens, have 100 of their own, and generate 8."""
    scheduler, shared = Scheduler(PrefixCache(MemoryPlan(1024, 8192, 512)), 16384), tokens(64)
    for number in range(count):
        scheduler.add(Request(number, np.append(shared, tokens(100)), GREEDY, 8))
    start = time.perf_counter()
    finish(scheduler)
    return time.perf_counter() - start


def admissions(length: int, kept: int, block_size: int, interval: int) -> list[float]:
    """Seconds to admit each of 20 questions on a document, after `kept` earlier ones."""
    scheduler = Scheduler(PrefixCache(MemoryPlan(block_size, 2 * length // block_size, 512, 4096, interval)), 16384)
    document, seconds = tokens(length), []
    for number in range(kept + 20):
        scheduler.add(Request(number, np.append(document, tokens(30)), GREEDY, 8))
        start = time.perf_counter()
        scheduler.admit()
        seconds.append(time.perf_counter() - start)
        finish(scheduler)
    assert len(scheduler.cache.prefixes) > kept
    return seconds[kept:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    report = harness.Report(parser.parse_args().output, "engine_scheduler")
    for count in (400, 4000):
        seconds = statistics.median(many_requests(count) for _ in range(3))
        report.add(requests=count, s=seconds, us_per_request=1e6 * seconds / count)
    for model, block_size, interval in (("attention", 1024, 0), ("attention", 256, 0), ("hybrid", 256, 256)):
        seconds = admissions(2**20, 200, block_size, interval)
        median, worst = 1e3 * statistics.median(seconds), 1e3 * max(seconds)
        report.add(model=model, block_size=block_size, tokens=2**20, kept=200, admit_ms=median, worst_ms=worst)


if __name__ == "__main__":
    main()
