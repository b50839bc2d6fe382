"""What drafting three tokens with an MTP head and verifying them costs, over a plain decode step.

python bench/mtp_step.py qwen3.5-0.8b --device cpu --length 8
python bench/mtp_step.py qwen3.5-27b --length 256

The weights are random and in 4 bits, so the drafts are wrong, and they are kept from backing off. Both caches are
filled with random rows. The two kinds of answer take turns on one engine.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import torch

import harness
from asking import Asker
from gpu_models import config_of, packing_at_random
from harness import K
from sparse_kv.engine.drafter import Backoff
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import Model

TOKENS, TURNS = 16, 3


def start(args: argparse.Namespace) -> Engine:
    config = config_of(args.shape)
    config.mtp_num_hidden_layers, config.dtype = 1, torch.bfloat16
    options = {"quantize": "int4", "draft": "mtp", "max_model_len": (args.length + 1) * K}
    with tempfile.TemporaryDirectory() as folder, packing_at_random():
        if args.device == "cuda":
            return harness.random_engine(config, args.gib, **options)
        return Engine(Model(folder, config, device="cpu", load_format="dummy", **options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=["qwen3.5-0.8b", "qwen3.5-27b"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--length", type=int, default=128, help="in units of 1,024")
    parser.add_argument("--gib", type=int, default=24, help="the card's memory")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report, asker = harness.Report(args.output, "mtp_step"), Asker(start(args))
    asker.lengthen(args.length * K)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with mock.patch.object(Backoff, "record"):
        for drafts in [False, True] * TURNS:  # an answer's last steps have no room for a whole draft
            seconds[drafts] += asker.ask([1] * 8, TOKENS, drafts, ignore_eos=True).step_seconds[1:-4]
    plain, drafting = (1e3 * statistics.median(each) for each in seconds.values())
    report.add(shape=args.shape, plain_ms=plain, drafting_ms=drafting, ratio=drafting / plain)


if __name__ == "__main__":
    main()
