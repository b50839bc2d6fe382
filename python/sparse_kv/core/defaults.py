"""Defaults that the command's help shows. They stand apart so that showing them does not import torch."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For `prepare` and the commands. docs/speed.md has the measurements behind them.
EXTEND_TOKENS, SPECULATIVE_TOKENS = 128, 15
CACHE_DIR_GB = 50.0
# It follows each question. Small models answer from a long document only with such a reminder.
INSTRUCTION = "Answer from the document."
BENCH_SECTIONS = ("dense", "peers", "sparse", "threads", "long", "wide")
