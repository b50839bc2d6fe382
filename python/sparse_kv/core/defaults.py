"""Defaults and names that the command needs for its help and first checks, before it imports torch."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The longest question for which an extend step pays (docs/speed.md). It is opt-in, for its cost in docs/quality.md.
EXTEND_TOKENS = 128
SPECULATIVE_TOKENS = 15
CACHE_DIR_GB = 50.0
# It follows each question. Small models answer from a long document only with such a reminder.
INSTRUCTION = "Answer from the document."
UNFINISHED = ".partial"  # ends the name of what a reading keeps until it is done
PLAIN_Q4 = "Q4_0-PLAIN"  # ggml's, without the key transform
BENCH_SECTIONS = ("dense", "peers", "sparse", "threads", "long", "wide")
