"""Defaults and names that the command needs for its help and first checks, before it imports torch."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The longest question that `--extend-tokens auto` reads sparsely.
EXTEND_TOKENS = 128
MAX_EXTEND_TOKENS = 1024
MAX_BLOCK_SIZE = 1 << 16
FORMATS = ("FP16", "BF16", "FP32", "Q8_0", "Q4_0")  # of the KV cache, in the order of the C++ enumeration
# torch's name for each name of a dtype.
DTYPES = {x: x for x in ("float16", "bfloat16", "float32")} | {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
# It follows each question. Small models answer from a long document only with such a reminder.
INSTRUCTION = "Answer from the document."
UNFINISHED = ".partial"  # ends the name of what a reading keeps until it is done
PLAIN_Q4 = "Q4_0-PLAIN"  # ggml's, without the key transform
BENCH_SECTIONS = ("dense", "peers", "sparse", "threads", "long", "wide")
