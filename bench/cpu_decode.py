"""Decoding and reading on a CPU, through the engine at the commands' settings, beside llama.cpp on the same GGUF file.

python bench/cpu_decode.py granite-Q4_K_M.gguf --llama-bench PATH --busy

Build llama-bench for this CPU. It fills its context with random tokens, and we fill ours with random rows. Each side
reads 512 tokens from the start, and decodes after 512 tokens and at each length. The two take turns. llama.cpp runs
with each of its ways to attend that is still within half of the fastest, and the best figure counts.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import torch

import harness
from asking import Asker
from harness import K
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import Model

READ, WRITTEN, OURS = 512, 32, "sparse_kv"
PEER_SETTINGS = ["-fa on", "-fa off", "-fa on -ctk q8_0 -ctv q8_0"]


def peer(args: argparse.Namespace, setting: str, read: int, written: int, depth: int) -> float:
    """Returns llama.cpp's tokens a second."""
    sizes = f"-p {read} -n {written} -d {depth} -r 1 -t {torch.get_num_threads()} -o json {setting}"
    run = subprocess.run([args.llama_bench, "-m", args.gguf, *sizes.split()], capture_output=True, check=True)
    return json.loads(run.stdout)[0]["avg_ts"]


def decoding(asker: Asker) -> float:
    return asker.ask(asker.random.integers(1000, 100_000, 2), WRITTEN + 1, ignore_eos=True).tokens_per_second


def compare(args: argparse.Namespace, asker: Asker, settings: list[str], depth: int) -> dict[str, float]:
    """Returns each side's median tokens a second: of decoding at a depth, or with none of reading."""
    rates = defaultdict(list)
    for _ in range(args.turns):
        rates[OURS].append(decoding(asker) if depth else asker.reading_rate(READ))
        for setting in settings:
            rates[setting].append(peer(args, setting, 0 if depth else READ, WRITTEN if depth else 0, depth))
        best = max((max(rates[each]) for each in settings), default=0)
        settings = [each for each in settings if max(rates[each]) >= 0.8 * best]  # later turns skip clear losers
    return {side: statistics.median(each) for side, each in rates.items()}


def beside_a_busy_process(args: argparse.Namespace, asker: Asker) -> dict[str, float]:
    """Returns our tokens a second at the defaults and with one thread, while another process spins."""
    threads = torch.get_num_threads()
    lone = Asker(Engine(Model(args.gguf, device="cpu", threads=1, max_model_len=K)))
    lone.lengthen(READ)
    rates = defaultdict(list)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for name, each, count in [("defaults", asker, threads), ("one_thread", lone, 1)] * args.turns:
                torch.set_num_threads(count)
                rates[name].append(decoding(each))
        finally:
            busy.kill()
            torch.set_num_threads(threads)
    return {name: statistics.median(each) for name, each in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--lengths", type=int, nargs="*", default=[8, 30], help="in units of 1,024")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's benchmark program")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--busy", action="store_true", help="also decode beside a busy process")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report, settings = (
        harness.Report(args.output, f"cpu_decode_{args.gguf.stem}"),
        PEER_SETTINGS * bool(args.llama_bench),
    )
    asker = Asker(Engine(Model(args.gguf, device="cpu", max_model_len=(max(args.lengths, default=0) + 1) * K)))
    decoding(asker)  # which records the step
    for depth in (0, READ, *(K * n for n in sorted(args.lengths))):
        if depth:
            asker.lengthen(depth)
        rates = compare(args, asker, settings, depth)
        best = max((rates[each] for each in settings), default=0)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        what = "decoding" if depth else "reading"
        report.add(what=what, depth=depth, **rates, ratio=best and rates[OURS] / best, peak_gb=peak)
        settings = [each for each in settings if not depth or rates[each] >= best / 2]
        if depth == READ and args.busy:
            rates = beside_a_busy_process(args, asker)
            report.add(what="beside a busy process", **rates, ratio=rates["defaults"] / rates["one_thread"])


if __name__ == "__main__":
    main()
