"""Decoding and reading on a CPU, through the engine at the commands' settings, beside llama.cpp.

python bench/cpu_decode.py --llama-bench PATH --gguf granite-Q8_0.gguf

Build llama-bench for this CPU. It fills its context with random tokens, and we fill ours with random rows. At each
length it runs with each of its ways to attend that is still within half of the fastest, and the best figure counts.
"""

import argparse
import json
import resource
import statistics
import subprocess
from pathlib import Path

import torch

import harness
from asking import Asker
from harness import K
from server_rig import GRANITE
from sparse_kv.documents.model import DocumentModel

READ, WRITTEN, REPEATS = 256, 48, 3
PEER_SETTINGS = ["-fa on", "-fa off", "-fa on -ctk q8_0 -ctv q8_0"]


def ours(asker: Asker, length: int) -> tuple[float, float]:
    """Returns the tokens a second of reading and of decoding, after `length` tokens."""
    if length:
        asker.lengthen(length)
    prompts = asker.random.integers(1000, 100_000, (REPEATS, READ))
    answers = [asker.ask(prompt, WRITTEN, ignore_eos=True) for prompt in prompts]
    reading = READ / statistics.median(answer.first_seconds for answer in answers)
    return reading, statistics.median(answer.tokens_per_second for answer in answers)


def peer(args: argparse.Namespace, length: int, setting: str) -> tuple[float, float]:
    """Returns the same of llama.cpp."""
    sizes = f"-p {READ} -n {WRITTEN} -d {length} -r {REPEATS} -t {torch.get_num_threads()} -o json {setting}"
    run = subprocess.run([args.llama_bench, "-m", args.gguf, *sizes.split()], stdout=subprocess.PIPE, check=True)
    reading, decoding = (statistics.median(test["samples_ts"]) for test in json.loads(run.stdout))
    return reading, decoding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--quantize", default="int8", choices=["none", "int8", "int4"])
    parser.add_argument("--lengths", type=int, nargs="+", default=[0, 8, 30], help="in units of 1,024")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's benchmark program")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf go together")
    report, settings = harness.Report(args.output, "cpu_decode"), PEER_SETTINGS if args.gguf else []
    quantize = None if args.quantize == "none" else args.quantize
    model = DocumentModel(args.model, device="cpu", threads=args.threads, quantize=quantize)
    asker = Asker(model.engine((max(args.lengths) + 1) * K))
    for length in (K * n for n in sorted(args.lengths)):
        theirs = {setting: peer(args, length, setting) for setting in settings}
        for setting, (reading, decoding) in theirs.items():
            report.add(setting=f"llama.cpp {setting}", tokens=length, reading=reading, decoding=decoding)
        reading, decoding = ours(asker, length)
        row = {"reading": reading, "decoding": decoding}
        row["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        if theirs:
            best_reading, best = map(max, zip(*theirs.values(), strict=True))
            row |= {"reading_times_peer": reading / best_reading, "decoding_times_peer": decoding / best}
            settings = [setting for setting in settings if theirs[setting][1] >= best / 2]
        report.add(setting="sparse_kv", tokens=length, **row)


if __name__ == "__main__":
    main()
