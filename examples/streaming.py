"""Prints an answer from the engine as it is generated."""

import argparse
from typing import Any

from sparse_kv import LLM, SamplingParams

PROMPT = "The lighthouse keeper climbed the stairs, and"


def show(output: Any) -> None:
    """Prints what one step added. Its text holds only whole characters."""
    print(output.text, end="", flush=True)
    if output.finish_reason:
        print(f"\n[{output.finish_reason}]")


def main(name: str) -> None:
    with LLM(name, dtype="float32") as llm:
        print(PROMPT, end="")
        llm.add_request(PROMPT, SamplingParams(temperature=0, max_tokens=32), on_output=show)
        while not llm.is_finished():
            llm.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
