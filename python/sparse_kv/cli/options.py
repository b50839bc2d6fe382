"""Options that several commands take."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from sparse_kv.core.defaults import DEFAULT_MODEL
from sparse_kv.engine.options import FLAGS

Command = Callable[..., None]

MODEL_HELP = "A Hugging Face name, a folder, a .gguf file, or REPOSITORY:TYPE for a GGUF on the hub."
ModelName = Annotated[str, Option("--model", help=MODEL_HELP)]
SavedModelName = Annotated[
    str | None, Option("--model", help=MODEL_HELP, show_default=f"an index's, or {DEFAULT_MODEL}")
]
Include = Annotated[list[str] | None, Option(help="In folders, read only the files that match, as in .gitignore.")]
Exclude = Annotated[list[str] | None, Option(help="In folders, skip what matches. Both can be repeated.")]
System = Annotated[str | None, Option(help="A system message, which comes before the document.")]

# Groups of the engine's flags.
LOADING = ("context", "yarn_orig_ctx", "dtype", "device", "threads")
STORAGE = ("kv_type", "v_type", "cache_gb")
DECODING = ("budget", "extend_tokens", "speculative_tokens")
SAVED = ("context", "yarn_orig_ctx", "kv_type", "v_type", "quantize")  # which an index records


def engine_flags(*names: str, saved: bool = False) -> Callable[[Command], Command]:
    """Gives a command these of the engine's options as flags. It gets them as `**flags`, but for any that is None.

    With `saved`, those that an index records have no default of their own.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            command(**{name: value for name, value in given.items() if value is not None or name not in names})

        own = [x for x in inspect.signature(command).parameters.values() if x.kind is not x.VAR_KEYWORD]
        flags = [_parameter(name, saved and name in SAVED) for name in names]
        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return run

    return decorate


def _parameter(name: str, saved: bool) -> inspect.Parameter:
    option, facts = FLAGS[name], FLAGS[name].metadata
    kind = next(x for x in (*typing.get_args(option.type), option.type, str) if x in (str, int, float))
    shown = (
        f"an index's, or {option.default if facts['shown'] is True else facts['shown']}" if saved else facts["shown"]
    )
    flag = Option(help=facts["help"], show_default=shown, min=facts["limits"][0] if kind is int else None)
    default, annotation = None if saved else option.default, Annotated[kind | None, flag]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
