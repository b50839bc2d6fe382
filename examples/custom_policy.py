"""Decodes in the engine under a policy written in Python."""

import argparse

from sparse_kv import LLM, PolicyContext, SamplingParams, SparsePolicy

PROMPT = "".join(f"Locker {number} opens with the code {1000 + 37 * number}.\n" for number in range(1, 101))


class FirstAndLastBlocks(SparsePolicy):
    """Attends the first block and the last full one. The tokens after that are always attended."""

    supports_prefill = False  # so the prompt is read densely

    def __init__(self) -> None:
        self.offered = self.chosen = 0

    def select_blocks(self, available_blocks: list[int], ctx: PolicyContext) -> list[int]:
        """Called for each layer and sequence at every step. `ctx.query` has the queries to rank blocks by."""
        chosen = available_blocks[:1] + available_blocks[1:][-1:]
        self.offered += len(available_blocks)
        self.chosen += len(chosen)
        return chosen


def main(name: str) -> None:
    policy = FirstAndLastBlocks()
    with LLM(name, dtype="float32", policy=policy, kvcache_block_size=256) as llm:
        (output,) = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
    print(output["text"])
    print(f"The policy chose {policy.chosen} of {policy.offered} blocks.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
