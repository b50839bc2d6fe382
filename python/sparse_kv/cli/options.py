"""Options that several commands take."""

from typing import Annotated

from typer import Option

from sparse_kv.core.defaults import DEFAULT_MODEL, EXTEND_TOKENS

ModelName = Annotated[str, Option("--model", help="A Hugging Face name or a folder.")]
Budget = Annotated[str, Option(help="Tokens attended per step: a number, auto or dense.")]
Device = Annotated[str, Option(help="Where the model runs: auto, cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads.", show_default="the usable cores")]
KV_TYPE_HELP = "The cache's format: FP16, BF16, FP32, Q8_0 or Q4_0."
KvType = Annotated[str, Option(help=KV_TYPE_HELP)]
Prefill = Annotated[
    str, Option(help="The attention that reads a text: dense, sketch (quicker, and close), minference or xattn.")
]
Dtype = Annotated[
    str, Option(help="The model's dtype: float32, bfloat16, float16, or auto: its own, computed in float32 on a CPU.")
]
ExtendTokens = Annotated[
    int,
    Option(
        min=1,
        help=f"Read questions of up to this many tokens sparsely. {EXTEND_TOKENS} answers sooner, and less closely.",
    ),
]
SpeculativeTokens = Annotated[
    int, Option(min=0, help="The most tokens to draft from the context at a step; 0 for none.")
]
QUANTIZE_HELP = "Quantize the weights as they load: int8 or int4."
Quantize = Annotated[str | None, Option(help=QUANTIZE_HELP)]
Include = Annotated[list[str] | None, Option(help="In folders, read only the files that match, as in .gitignore.")]
Exclude = Annotated[list[str] | None, Option(help="In folders, skip what matches. Both can be repeated.")]
System = Annotated[str | None, Option(help="A system message, which comes before the document.")]

# For the commands that take an index, whose own values are the defaults.
SavedModelName = Annotated[
    str | None,
    Option("--model", help="A Hugging Face name or a folder.", show_default=f"an index's, or {DEFAULT_MODEL}"),
]
SavedKvType = Annotated[str | None, Option(help=KV_TYPE_HELP, show_default="an index's, or Q8_0")]
SavedQuantize = Annotated[str | None, Option(help=QUANTIZE_HELP, show_default="an index's, or none")]
Context = Annotated[
    int | None,
    Option(min=1, help="The most tokens. Past the model's own limit, YaRN extends it.", show_default="the model's"),
]
YarnOrigCtx = Annotated[
    int | None,
    Option(
        min=1, help="The length that YaRN stretches to --context: 32768 for Qwen3.", show_default="the model's limit"
    ),
]
