"""Options that several commands take."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Context, Option

from sparse_kv.core.defaults import DEFAULT_MODEL
from sparse_kv.engine.options import FLAGS

Command = Callable[..., None]

MODEL_HELP = "A Hugging Face name, a folder, a .gguf file, or REPOSITORY:TYPE for a GGUF on the hub."
ModelName = Annotated[str, Option("--model", "-m", help=MODEL_HELP)]
SavedModelName = Annotated[
    str | None, Option("--model", "-m", help=MODEL_HELP, show_default=f"an index's, or {DEFAULT_MODEL}")
]
Include = Annotated[list[str] | None, Option(help="In folders, read only the files that match, as in .gitignore.")]
Exclude = Annotated[list[str] | None, Option(help="In folders, skip what matches. Both can be repeated.")]
System = Annotated[str | None, Option(help="A system message, which comes before the document.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens that add up to this.")]
TopK = Annotated[int | None, Option(min=1, help="Sample from this many tokens.")]
MinP = Annotated[float | None, Option(help="Sample from tokens with this share of the top probability.")]
Seed = Annotated[int | None, Option(help="Makes sampled answers repeatable.")]
PENALTY_HELP = "Above 1, it discourages tokens of the context."

# Groups of the engine's flags.
LOADING = ("context", "yarn_orig_ctx", "dtype", "device", "threads")
STORAGE = ("kv_type", "v_type", "cache_gb")
DECODING = ("budget", "extend_tokens", "speculative_tokens", "draft")
SAVED = ("context", "yarn_orig_ctx", "kv_type", "v_type", "quantize")  # which an index records
OTHERS_CONTEXT = ("--ctx-size", "-c", "--max-model-len")  # llama.cpp's and vLLM's names for --context


def engine_flags(*names: str, saved: bool = False, also_saved: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Gives a command these of the engine's options as flags. It gets them as `**flags`, but for any that is None.

    With `saved`, those that an index records have no default of their own, nor have those in `also_saved`.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(others_context: None = None, **given: Any) -> None:
            given = {name: value for name, value in given.items() if value is not None or name not in names}
            if "quantize" in names and given.get("quantize", "").lower() == "none":  # it overrides an index's
                given["quantize"] = None
            command(**given)

        own = [x for x in inspect.signature(command).parameters.values() if x.kind is not x.VAR_KEYWORD]
        flags = [_parameter(name, (saved and name in SAVED) or name in also_saved) for name in names]
        if "context" in names:
            hint = Option(*OTHERS_CONTEXT, hidden=True, is_eager=True, callback=_refuse_others_context)
            flags.append(_keyword("others_context", Annotated[str | None, hint]))
        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return run

    return decorate


def model_argument(command: Command) -> Command:
    """Lets a command take its --model as an argument too, as `vllm serve` does. It goes above `engine_flags`."""

    @functools.wraps(command)
    def run(invocation: Context, model: str | None, **given: Any) -> None:
        source = invocation.get_parameter_source("model_name")
        if model is not None and source is not None and source.name == "COMMANDLINE":
            raise ValueError(f"the model is given twice, as {model} and as --model {given['model_name']}; give one")
        command(**given if model is None else given | {"model_name": model})

    argument = Annotated[str | None, Argument(help="The same as --model.", metavar="MODEL", show_default=False)]
    own = inspect.signature(command).parameters.values()
    added = [_keyword("invocation", Context), _keyword("model", argument)]
    run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return run


def drawing_flags(temperature: float, **flags: Any) -> dict[str, Any]:
    """Returns the sampling flags that were given, and refuses them if decoding is greedy."""
    if (given := {name: x for name, x in flags.items() if x is not None}) and not temperature:
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} needs a --temperature above 0")
    return given


def _refuse_others_context(value: str | None) -> None:
    if value is not None:
        raise ValueError(f"the context's length is set by --context here; use --context {value}")


def _keyword(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parameter(name: str, saved: bool) -> inspect.Parameter:
    option, facts = FLAGS[name], FLAGS[name].metadata
    kind = next(x for x in (*typing.get_args(option.type), option.type, str) if x in (str, int, float))
    own = (option.default or "none") if facts["shown"] is True else facts["shown"]
    shown = f"an index's, or {own}" if saved else facts["shown"]
    flag = Option(help=facts["help"], show_default=shown, min=facts["limits"][0] if kind is int else None)
    return _keyword(name, Annotated[kind | None, flag], None if saved else option.default)
