"""The 27B from a 3.5-bit GGUF with its MTP head, through the server, within a small card's memory.

python bench/small_card.py model.gguf --length 256 --gib 14.5
python bench/small_card.py model.gguf --length 1024 --gib 22
python bench/small_card.py small.gguf --shape qwen3.5-0.8b --device cpu --length 8

The file is written if it is not there. Its weights are random, so every draft is rejected, and they are kept from
backing off. The cache is filled with random rows, and on a GPU the queries follow a random walk. Memory is what the
driver counts, with the CUDA context.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import harness
import random_gguf
from asking import Asker
from gpu_models import completion_seconds, config_of
from harness import K
from server_rig import served
from sparse_kv.engine import worker
from sparse_kv.engine.drafter import HEAD_DRAFT, Backoff
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import Model
from sparse_kv.engine.sampler import sample

# The tokens of an answer and of a further prompt, and the turns that the two kinds of answer take.
SIZES = {"cuda": (200, 16 * K, 2), "cpu": (12, 256, 3)}
SHORT_ANSWER = 8


def start(args: argparse.Namespace) -> Asker:
    if not args.file.exists():
        random_gguf.write(args.file, config_of(args.shape), "3.5-bit")
    options = {"device": args.device, "draft": "mtp", "context": args.length * K}
    if args.device == "cpu":
        return Asker(Engine(Model(args.file, **options)))
    walk = harness.WalkingTokens(HEAD_DRAFT + 1)
    return Asker(Engine(Model(args.file, **options, **harness.within_card(args.gib))), walk.follow)


def step_seconds(engine: Engine, complete: Callable[..., float], count: int, drafts: bool) -> float:
    """Measures a step as a client sees it, from a long answer less a short one."""
    with mock.patch.object(engine, "_drafter", engine._drafter if drafts else lambda _: None):
        short, long = (complete([], SHORT_ANSWER + more) for more in (0, count))
    return (long - short) / count


def measure(asker: Asker, report: harness.Report) -> None:
    """Serves the engine, and closes it."""
    engine, device = asker.engine, asker.engine.model.device.type
    (count, read, turns), memory = SIZES[device], harness.used_gib if device == "cuda" else lambda: None

    def walk_and_sample(*given: Any) -> Any:
        """Makes the next step's queries while a GPU is still busy with this one."""
        for request in engine.scheduler.running.values():
            asker.before_step(request)
        return sample(*given)

    with (
        mock.patch.object(worker, "sample", walk_and_sample),
        mock.patch.object(Backoff, "record"),
        served(lambda: engine) as (_, call),
    ):

        def complete(more: list[int], tokens: int) -> float:
            return call(completion_seconds, [*asker.document.tolist(), *more, 1, 2], tokens)

        complete([], SHORT_ANSWER)
        timed = functools.partial(step_seconds, engine, complete, count)
        plain, drafting = map(statistics.fmean, zip(*((timed(False), timed(True)) for _ in range(turns)), strict=True))
        report.add(
            what="decode", tokens_per_s=1 / plain, drafting_ms=1e3 * drafting, ratio=drafting / plain, gib=memory()
        )
        _, seconds = (complete(asker.random.integers(1000, 100_000, size).tolist(), 1) for size in (read // 4, read))
        report.add(what="reading at the end", tokens_per_s=read / seconds, gib=memory())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--shape", choices=["qwen3.5-27b", "qwen3.5-0.8b"], default="qwen3.5-27b")
    parser.add_argument("--device", choices=list(SIZES), default="cuda")
    parser.add_argument("--length", type=int, default=256, help="in units of 1,024")
    parser.add_argument("--gib", type=float, default=14.5, help="the card's memory")
    parser.add_argument("--profile", action="store_true", help="on a GPU")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report, asker = harness.Report(args.output, f"small_card_{args.length}"), start(args)
    report.add(what="plan", **vars(asker.engine.plan))
    if args.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    asker.lengthen(args.length * K - SIZES[args.device][1] - K)
    with mock.patch.object(Backoff, "record"):
        for drafts in (False, True) if args.profile else ():
            report.add(what="ms a step", drafts=drafts, **asker.kernel_milliseconds(drafts=drafts))
    measure(asker, report)


if __name__ == "__main__":
    main()
