"""A whole reading with SKETCH_PREFILL beside the dense one.

python bench/sketch_prefill.py --text book.txt  # on a CPU: granite, through the engine as `sparse-kv index` runs it
python bench/sketch_prefill.py --density 0.25  # on a GPU: the engine on a random Llama-8B, within 24 GiB

Random weights have nothing to find. So on a GPU the estimate runs, and its chances are then replaced by random ones
that give a reading of 128K about that density. A longer one has the same sampled share, or with --falls one that goes
as that negative power of the length. They scatter each tile's keys widely. One reading serves all --lengths, so the
engine's plan is that for the longest.
"""

import argparse
import contextlib
import gc
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import harness
from asking import Asker
from harness import K
from server_rig import GRANITE
from sparse_kv.bench.workloads import Q_HEADS
from sparse_kv.core.native import cpu
from sparse_kv.documents.answering import Document
from sparse_kv.documents.model import DocumentModel
from sparse_kv.engine.step_loop import StepLoop
from sparse_kv.ops.prefill import Estimate
from sparse_kv.ops.sampled import MAX_KEYS, TILE
from sparse_kv.policies.sketch_prefill import SPANS, SketchPrefillPolicy

DENSITY_AT = 128


def on_cpu(report: harness.Report, args: argparse.Namespace) -> None:
    for length in args.lengths or [31]:
        seconds = {}
        for name in args.prefills:
            model = DocumentModel(args.model, device="cpu", prefill=name)
            ids = model.chat.document(args.text.read_text(encoding="utf-8")[: 8 * length * K])[: length * K]
            document = Document(model, model.engine(len(ids) + K))
            document.read(ids, lambda _: None)
            seconds[name] = document.seconds
            row = {"s": document.seconds, "density": document.usage.prefill_density}
            report.add(prefill=name, tokens=len(ids), **row, times_first=seconds[args.prefills[0]] / seconds[name])
            document.engine.close()


@contextlib.contextmanager
def with_density(density: float, falls: float) -> Iterator[None]:
    """Replaces the GPU's chances, allowing for what is always dense: the first tokens, and each span's own."""
    from sparse_kv.ops import triton_sampled

    span, estimate, tokens = SPANS["cuda"], triton_sampled.estimate, DENSITY_AT * K
    first = SketchPrefillPolicy._min_lengths["cuda"] - span
    dense = (first**2 + (tokens - first) * span) / tokens**2
    noise = torch.empty(Q_HEADS * span // TILE * MAX_KEYS, dtype=torch.int16, device="cuda")
    share, attend, drawn = max(0, density - dense) / (1 - dense), SketchPrefillPolicy._attend, -1

    def drawing(policy: SketchPrefillPolicy, q: torch.Tensor, position: int, *rest: Any) -> Any:
        nonlocal drawn
        # A reading's share is a mean over its pairs, so the share at its end is lower.
        lower = (1 - falls / 2) * ((position + len(q) / 2) / tokens) ** -falls if position >= tokens else 1
        if drawn != (most := round(2 * share * lower * cpu.CERTAIN)):
            noise.random_((drawn := most) + 1)
        return attend(policy, q, position, *rest)

    def replaced(*given: Any) -> Estimate:
        chances, misses = estimate(*given)
        return Estimate(
            noise[: chances.numel()].view(chances.shape) if chances.is_contiguous() else chances, 0 * misses
        )

    with (
        mock.patch.object(triton_sampled, "estimate", replaced),
        mock.patch.object(SketchPrefillPolicy, "_attend", drawing),
    ):
        yield


def read(asker: Asker, lengths: list[int]) -> Iterator[dict[str, float]]:
    """Reads a new document of the last length. Yields the seconds and the bus's bytes up to each, and the density."""
    engine, ahead = asker.engine, list(lengths)
    engine.reset_prefix_cache()
    asker.document = asker.random.integers(1000, 100_000, lengths[-1], np.int32)
    start, before = time.perf_counter(), asker.sent_bytes()
    for output in StepLoop(engine).run(engine.new_document(asker.document)):
        if output.computed_tokens >= ahead[0]:
            del ahead[0]
            seconds, sent = time.perf_counter() - start, (asker.sent_bytes() - before) / 1e9
            row = {"tokens": output.computed_tokens, "s": seconds, "bus_gb": sent, "gib": harness.used_gib()}
            yield row if output.usage is None else row | {"density": output.usage.prefill_density}


def kernel_seconds(asker: Asker, tokens: int) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        (row,) = read(asker, [tokens])
    return {"whole": row["s"], **harness.kernel_seconds(profile)}


def on_gpu(report: harness.Report, args: argparse.Namespace) -> None:
    lengths, seconds = sorted(K * n for n in args.lengths or [DENSITY_AT]), dict[int, float]()
    for name in args.prefills:
        gc.collect()
        with with_density(args.density, args.falls) if name == "sketch" else contextlib.nullcontext():
            engine = harness.random_engine(harness.llama_8b_config(), max_model_len=lengths[-1] + K, prefill=name)
            report.add(prefill=name, step_tokens=engine.plan.step_tokens, long_step_tokens=engine.plan.long_step_tokens)
            list(read(asker := Asker(engine), [48 * K]))  # cuDNN and Triton compile
            for length, row in zip(lengths, read(asker, lengths), strict=True):
                report.add(prefill=name, **row, times_first=seconds.setdefault(length, row["s"]) / row["s"])
            if args.profile:
                report.add(what="seconds by kernel", **kernel_seconds(asker, lengths[0]))
            engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="real text, for the CPU")
    parser.add_argument("--model", default=GRANITE, help="on a CPU")
    parser.add_argument("--lengths", type=int, nargs="+", help="in units of 1,024")
    parser.add_argument("--prefills", nargs="+", choices=["dense", "sketch"], default=["dense", "sketch"])
    parser.add_argument("--density", type=float, default=0.25, help="on a GPU")
    parser.add_argument(
        "--falls", type=float, default=0, help="on a GPU; 0.5 halves the share at four times the length"
    )
    parser.add_argument("--profile", action="store_true", help="on a GPU")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    (on_cpu if args.text else on_gpu)(harness.Report(args.output, "sketch_prefill"), args)


if __name__ == "__main__":
    main()
