"""The engine on a GPU, with a random-weight Llama-8B and sequences of 128K tokens that are filled with random rows.

`capture` times one sequence beside SparseCache's captured step.
`batch` times one sequence and eight under SKETCH. `full` times exact attention with offload, beside a plain copy.
"""

import argparse
import gc
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import harness
from harness import K
from rig import Rig
from sparse_kv import LLM, SamplingParams, SparseCache, load
from sparse_kv.bench.workloads import HEAD_DIM, KV_HEADS, median_seconds

MAX_STEPS = 1000
PARTS = ["capture", "full", "batch"]


def engine(length: int, sequences: int, make: Callable[..., LLM] = load, **options: Any) -> LLM:
    """By default at the commands' settings. With `LLM` as `make`, the options are nano-vllm's."""
    own = {"load_format": "dummy", "dtype": "bfloat16", "max_model_len": length + 2 * K, "max_num_seqs": sequences}
    with tempfile.TemporaryDirectory() as folder:
        harness.llama_8b_config().save_pretrained(folder)
        return make(folder, **own | options)


def add_filled(llm: LLM, length: int) -> int:
    """Starts a request whose prompt counts as read."""
    params = SamplingParams(temperature=0, max_tokens=MAX_STEPS, ignore_eos=True)
    number = llm.add_request(torch.randint(1000, (length,)), params)
    scheduler, worker = llm._engine.scheduler, llm._engine.executor.worker
    llm._engine._admit()
    request = scheduler.running[number]
    harness.write_random(Rig(worker.backend, worker.sequences[request.prefix.id]), length)
    scheduler.update(request, length, ())
    request.append(0)
    request.drafter = None  # a random model repeats itself
    return number


def step_seconds(step: Callable[[], Any], walk: harness.WalkingQueries, steps: int = 30) -> float:
    for _ in range(10):
        step(), walk.advance()
    return median_seconds(lambda: (step(), walk.advance()), steps)


def against_capture(report: harness.Report, length: int, correlation: float) -> None:
    """Times `LLM.step` and SparseCache's captured step in turns, on one model and the same queries."""
    walk, llm = harness.WalkingQueries(), engine(length, 1, owns_process=False, **harness.within_card())
    cache = SparseCache(llm.model.config, gpu_cache_gb=llm._engine.plan.gpu_spare_bytes / 1e9)
    token = harness.random_ids(1).cpu()
    add_filled(llm, length)
    harness.fill(cache, length)
    walk.correlation, captured = correlation, cache.capture(llm.model)
    steps = llm.step, lambda: token.copy_(captured(token).argmax(-1, keepdim=True))
    turns = [[1e3 * step_seconds(step, walk) for step in steps] for _ in range(5)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    report.add(setting="LLM beside capture", tokens=length, llm_ms=ours, capture_ms=theirs, ratio=ours / theirs)


def batch(report: harness.Report, length: int, sequences: int, correlations: list[float]) -> None:
    walk, llm = harness.WalkingQueries(sequences), engine(length, sequences, **harness.within_card(32))
    requests, seconds = [add_filled(llm, length) for _ in range(sequences)], {}
    for count in (sequences, 1):
        for number in requests[count:]:
            llm.abort(number)
        for correlation in correlations:
            walk.correlation = correlation
            seconds[count, correlation] = step_seconds(llm.step, walk)
    for (count, correlation), each in seconds.items():
        report.add(
            setting="SKETCH, Q8_0",
            sequences=count,
            tokens=length,
            correlation=correlation,
            ms=1e3 * each,
            tokens_per_s=count / each,
            times_one=count * seconds[1, correlation] / each,
        )
    report.add(host_gb=llm._engine.cache_bytes() / 1e9, gpu_gb=torch.cuda.max_memory_allocated() / 1e9)


def bus_bytes_per_second() -> float:
    host, device = torch.ones(1 << 30, dtype=torch.uint8).pin_memory(), torch.empty(1 << 30, dtype=torch.uint8).cuda()
    return host.nbytes / median_seconds(lambda: (device.copy_(host, non_blocking=True), torch.cuda.synchronize()), 5)


def full(report: harness.Report, length: int, kept: int) -> None:
    llm = engine(length, 1, LLM, enable_cpu_offload=True, num_gpu_blocks=kept)
    add_filled(llm, length)
    llm.step()
    blocks, bus, steps = llm._engine.executor.worker.blocks, bus_bytes_per_second(), 5
    before = blocks.loaded_tokens
    seconds = median_seconds(llm.step, steps)
    moved = (blocks.loaded_tokens - before) / (steps + 1) * 4 * KV_HEADS * HEAD_DIM
    report.add(
        setting="FULL, BF16",
        tokens=length,
        gpu_blocks=kept,
        ms=1e3 * seconds,
        moved_gb=moved / 1e9,
        bus_gb_per_s=bus / 1e9,
        share_of_bus=moved / seconds / bus,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--length", type=int, default=128, help="in units of 1,024")
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--gpu-blocks", type=int, nargs="+", default=[0, 130])
    parser.add_argument(
        "--correlations", type=float, nargs="+", default=[harness.CORRELATION, 0.0], help="of a query with the last"
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report = harness.Report(args.output, "engine_gpu")
    if "capture" in args.parts:
        against_capture(report, args.length * K, args.correlations[0])
        gc.collect()
    for kept in args.gpu_blocks if "full" in args.parts else ():
        full(report, args.length * K, kept)
        gc.collect()
    if "batch" in args.parts:
        torch.cuda.reset_peak_memory_stats()
        batch(report, args.length * K, args.sequences, args.correlations)


if __name__ == "__main__":
    main()
