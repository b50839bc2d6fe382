"""sparse-kv chat."""

from typing import Annotated, Any

from typer import Option

from sparse_kv.cli import options
from sparse_kv.cli.output import quiet_libraries
from sparse_kv.core.defaults import DEFAULT_MODEL

OWN = "the model's"


@options.model_argument
@options.engine_flags(
    *options.LOADING, "quantize", *options.STORAGE, "prefill", *options.DECODING, "chat_template", "reasoning_budget"
)
def chat(
    model_name: options.ModelName = DEFAULT_MODEL,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="The longest answer.", show_default="no limit")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy.", show_default=OWN)] = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    min_p: options.MinP = None,
    seed: options.Seed = None,
    repetition_penalty: Annotated[float | None, Option(help=options.PENALTY_HELP, show_default=OWN)] = None,
    **flags: Any,
) -> None:
    """Chat with a model in the terminal."""
    from sparse_kv.chat.template import read_template
    from sparse_kv.cli.replies import Replies
    from sparse_kv.llm import load

    quiet_libraries()
    if "chat_template" in flags:
        read_template(flags["chat_template"])  # before the model loads
    drawing = {"top_p": top_p, "top_k": top_k, "min_p": min_p, "seed": seed}
    with load(model_name, max_num_seqs=1, **flags) as llm:
        params = llm._chat.sampling_params(
            max_tokens=max_new_tokens, temperature=temperature, repetition_penalty=repetition_penalty, **drawing
        )
        options.drawing_flags(params.temperature, **drawing)
        Replies(llm, params, system).run()
