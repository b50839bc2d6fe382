"""Time to the first token of a prompt, and of later ones that start with the same 7,000 tokens."""

import argparse
import random
import statistics
import time
from pathlib import Path

import harness
from sparse_kv import LLM, SamplingParams
from sparse_kv.core.defaults import DEFAULT_MODEL

PREFIX, QUESTION = 7000, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    llm, rng = LLM(args.model, max_model_len=8192, dtype="float32"), random.Random(0)

    def first_token_seconds(prefix: list[int]) -> float:
        prompt, start = prefix + rng.choices(range(100, 1000), k=QUESTION), time.perf_counter()
        llm.generate([prompt], SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        return time.perf_counter() - start

    first_token_seconds([])
    prefix = rng.choices(range(100, 1000), k=PREFIX)
    first, second, *later = (first_token_seconds(prefix) for _ in range(5))
    harness.Report(args.output, "engine_prefix").add(
        prefix=PREFIX, first_s=first, second_s=second, later_s=statistics.median(later), times_sooner=first / second
    )


if __name__ == "__main__":
    main()
