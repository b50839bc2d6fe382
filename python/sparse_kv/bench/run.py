"""What `sparse-kv bench` measures, as groups of rows."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sparse_kv.bench import peers, plots, workloads
from sparse_kv.bench.workloads import Probe, Timing, Workload
from sparse_kv.core.native import cpu
from sparse_kv.cpu_infer import CPUInfer

Row = dict[str, Any]


class Bench:
    """Runs the sections, each a method. The roofline is measured before each, and again beside the main kernels."""

    def __init__(self, pool: CPUInfer, tokens: int, llama_cpp: peers.LlamaCpp | None) -> None:
        self._pool, self._tokens, self._llama_cpp = pool, tokens, llama_cpp
        self._read = workloads.Roofline(pool)
        self._bandwidth = 0.0
        self._dense: dict[str, Timing] = {}

    def section(self, name: str) -> Iterator[Row]:
        self._bandwidth = self._read.bandwidth()
        yield {"section": name, "kernel": "read", "gb_per_s": self._bandwidth / 1e9}
        for row in getattr(self, f"_{name}_rows")():
            yield {"section": name, **row}

    def _row(self, timing: Timing, **more: Any) -> Row:
        return {
            "kernel": timing.name,
            "ms": 1e3 * timing.seconds,
            "of_roofline": timing.bandwidth / self._bandwidth,
        } | more

    def _ours(self, kv_type: str) -> Timing:
        if kv_type not in self._dense:
            self._dense[kv_type] = workloads.dense(self._pool, kv_type, self._tokens).timing()
        return self._dense[kv_type]

    def _paired(self, probe: Probe) -> Row:
        timing, bandwidth = self._read.beside(probe)
        return self._row(timing, of_roofline=timing.bandwidth / bandwidth, read_gb_per_s=bandwidth / 1e9)

    def _with_avx2(self, probe: Probe) -> Row:
        """Times a probe, and again with AVX2 forced where the CPU has wider vectors."""
        row = self._paired(probe)
        if cpu.active_isa().startswith(("avx512", "amx")):
            with using("avx2"):
                row["avx2_of_roofline"] = self._paired(probe)["of_roofline"]
        return row

    def _dense_rows(self) -> Iterator[Row]:
        for kv_type in workloads.BITS:
            probe = workloads.dense(self._pool, kv_type, self._tokens)
            row = self._with_avx2(probe)
            self._dense[kv_type] = Timing(probe.name, row["ms"] / 1e3, probe.bytes)
            yield row | {"times_fp16": self._dense["FP16"].seconds / self._dense[kv_type].seconds}

    def _peers_rows(self) -> Iterator[Row]:
        peer = peers.torch_dense(self._tokens)
        yield self._row(peer, our_speedup=peer.seconds / self._ours("FP16").seconds)
        if self._llama_cpp is None:
            return
        for kv_type in workloads.BITS:
            peer = self._llama_cpp.dense(kv_type, self._tokens, self._pool.thread_num)
            yield self._row(
                peer, our_speedup=peer.seconds / self._ours(kv_type).seconds, built_for=self._llama_cpp.vectors
            )

    def _sparse_rows(self) -> Iterator[Row]:
        tokens, dense = 4 * self._tokens, 4 * self._ours("FP16").seconds
        yield self._with_avx2(workloads.scan(self._pool, tokens))
        workload = workloads.sketched(self._pool, tokens)
        yield self._with_avx2(workloads.gathered(workload))
        yield self._paired(workloads.scattered(self._pool, tokens))
        for probe in (*workloads.sketch_steps(workload), workloads.quest_step(self._pool, tokens)):
            row = self._paired(probe)
            yield row | {"times_dense": 1e3 * dense / row["ms"]}

    def _long_rows(self) -> Iterator[Row]:
        """Times a step at two lengths. At a fixed budget, only the scan should grow."""
        for tokens in (4 * self._tokens, 32 * self._tokens):
            scan, step = (probe.timing() for probe in workloads.sketch_steps(workloads.sketched(self._pool, tokens)))
            yield self._row(step, scan_ms=1e3 * scan.seconds, rest_ms=1e3 * (step.seconds - scan.seconds))

    def _threads_rows(self) -> Iterator[Row]:
        most, loops, item = self._pool.thread_num, 1000, 20e-6
        seconds = workloads.seconds_per_task(self._pool, [cpu.busy_loops(loops, item)]) / loops - item
        yield {"kernel": f"waking and joining {most} threads", "ms": 1e3 * seconds}
        probe = workloads.dense(self._pool, "Q8_0", self._tokens)
        alone = probe.on(CPUInfer(1), "1 thread").timing(3)
        yield self._row(alone)
        for threads in sorted({min(8, most), most, 4 * most} - {1}):
            timing = probe.on(CPUInfer(threads), f"CPUInfer({threads})").timing(3)
            yield self._row(timing, times_one_thread=alone.seconds / timing.seconds)
        if most > 1:
            few = CPUInfer(min(4, most))
            even, uneven = probe.on(few, ""), probe.on(few, f"one of {few.thread_num} threads slowed 3 times")
            uneven.tasks = [cpu.handicapped(task, 3) for task in probe.tasks]
            timing = uneven.timing(3)
            yield self._row(timing, times_as_long=timing.seconds / even.timing(3).seconds)

    def _wide_rows(self) -> Iterator[Row]:
        """Times eight query heads per KV head, where AMX is used."""
        size = self._tokens * workloads.token_bytes("BF16")
        workload = Workload(self._pool, self._tokens, workloads.layers_for(size), 64, kv_type="BF16")
        probe = workload.probe("dense BF16, 64 query heads", size)
        timing = probe.timing()
        row = self._row(timing)
        if cpu.active_isa() == "amx":
            with using("avx512_vnni"):
                row["times_without_amx"] = probe.timing().seconds / timing.seconds
        yield row


@contextlib.contextmanager
def using(isa: str) -> Iterator[None]:
    before = cpu.active_isa()
    cpu.use_isa(isa)
    try:
        yield
    finally:
        cpu.use_isa(before)


def measure(threads: int | None, tokens: int, sections: list[str], llama_cpp: Path | None) -> Iterator[Row]:
    pool = CPUInfer(cpu.usable_cores() if threads is None else threads)
    torch.set_num_threads(pool.thread_num)
    bench = Bench(pool, tokens, None if llama_cpp is None else peers.LlamaCpp(llama_cpp))
    for name in sections:
        yield from bench.section(name)


def plot(rows: list[Row], path: Path) -> None:
    rows = [row for row in reversed(rows) if "of_roofline" in row]
    with plots.figure(path, width=8, height=1.2 + 0.3 * len(rows)) as (axes,):
        colours = ["grey" if row["section"] == "peers" else "C0" for row in rows]
        bars = axes.barh(range(len(rows)), [100 * row["of_roofline"] for row in rows], color=colours)
        axes.bar_label(bars, [f"{row['ms']:.3g} ms" for row in rows], padding=3)
        axes.set_yticks(range(len(rows)), [row["kernel"] for row in rows])
        axes.axvline(100, color="black", linestyle="--")
        axes.set(xlabel="% of this machine's read bandwidth", xlim=(0, 120), title="One layer of Llama-8B")
