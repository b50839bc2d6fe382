"""The engine on a GPU, with a random-weight Llama-8B and sequences of 128K tokens that are filled with random rows.

`batch` times one sequence and eight under SKETCH. `full` times exact attention with offload, beside a plain copy.
"""

import argparse
import functools
import gc
import tempfile
from pathlib import Path
from typing import Any

import torch

import harness
from harness import LAYERS, K
from sparse_kv import LLM, SamplingParams
from sparse_kv.tools.bench.workloads import HEAD_DIM, KV_HEADS, Q_HEADS, median_seconds

MOST_STEPS = 1000


def engine(length: int, sequences: int, **fields: Any) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        return LLM(
            folder,
            hf_config=harness.llama_8b_config(),
            load_format="dummy",
            dtype="bfloat16",
            max_model_len=length + 2 * K,
            max_num_seqs=sequences,
            num_kvcache_blocks=sequences * (length // K + 2),
            enable_cpu_offload=True,
            **fields,
        )


def add_filled(llm: LLM, length: int) -> int:
    """Starts a request whose prompt counts as read."""
    params = SamplingParams(temperature=0, max_tokens=MOST_STEPS, ignore_eos=True)
    number = llm.add_request(torch.randint(1000, (length,)), params)
    scheduler, runner = llm._scheduler, llm._ranks.runner
    scheduler.schedule()
    llm._edit()
    runner.attention.rows = [runner.rows[number]]
    for past in range(0, length, 32 * K):
        for layer in range(LAYERS):
            runner.attention.write(layer, 0, past, *harness.random_rows(2, min(32 * K, length - past), KV_HEADS))
    runner.attention.settle()
    scheduler.running[number].stored = length
    scheduler.running[number].append(0)
    return number


def batch(report: harness.Report, length: int, sequences: int, correlations: list[float]) -> None:
    """Random weights do not select as a real model does, so the queries are a random walk, as in gpu_decode.py."""
    llm = engine(length, sequences, kv_type="Q8_0", sparse_policy="SKETCH", num_gpu_blocks=0)
    attention, queries = llm._ranks.runner.attention, harness.random_rows(LAYERS, sequences, Q_HEADS)
    decode = attention.decode
    attention.decode = lambda layer, past, q, *rest: decode(layer, past, queries[layer, : len(q)], *rest)

    def step(correlation: float) -> None:
        llm.step()
        queries.mul_(correlation).add_(torch.randn_like(queries), alpha=(1 - correlation**2) ** 0.5)

    requests, seconds = [add_filled(llm, length) for _ in range(sequences)], {}
    for count in (sequences, 1):
        for number in requests[count:]:
            llm.abort(number)
        for correlation in correlations:
            for _ in range(10):
                step(correlation)
            seconds[count, correlation] = median_seconds(functools.partial(step, correlation), 30)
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
    report.add(host_gb=attention.store.native.bytes() / 1e9, gpu_gb=torch.cuda.max_memory_allocated() / 1e9)


def bus_bytes_per_second() -> float:
    host, device = torch.ones(1 << 30, dtype=torch.uint8).pin_memory(), torch.empty(1 << 30, dtype=torch.uint8).cuda()
    return host.nbytes / median_seconds(lambda: (device.copy_(host, non_blocking=True), torch.cuda.synchronize()), 5)


def full(report: harness.Report, length: int, kept: int) -> None:
    llm = engine(length, 1, num_gpu_blocks=kept)
    add_filled(llm, length)
    llm.step()
    blocks, bus, steps = llm._ranks.runner.attention.blocks, bus_bytes_per_second(), 5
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
    parser.add_argument("--parts", nargs="+", choices=["full", "batch"], default=["full", "batch"])
    parser.add_argument("--length", type=int, default=128, help="in units of 1,024")
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--gpu-blocks", type=int, nargs="+", default=[0, 128])
    parser.add_argument("--correlations", type=float, nargs="+", default=[0.96, 0.0], help="of a query with the last")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report = harness.Report(args.output, "engine_gpu")
    for kept in args.gpu_blocks if "full" in args.parts else ():
        full(report, args.length * K, kept)
        gc.collect()
    if "batch" in args.parts:
        torch.cuda.reset_peak_memory_stats()
        batch(report, args.length * K, args.sequences, args.correlations)


if __name__ == "__main__":
    main()
