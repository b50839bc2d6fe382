"""sparse-kv ask."""

import errno
import itertools
import os
import re
from typing import Annotated, Any

from typer import Argument, Option

from sparse_kv.cache.io.signature import is_saved_cache
from sparse_kv.cli import options
from sparse_kv.cli.output import note, quiet_libraries
from sparse_kv.core.defaults import INSTRUCTION, UNFINISHED

LIKE_A_PATH = re.compile(r"\S*(/|\.[A-Za-z]\w{0,4})")


@options.engine_flags(*options.LOADING, "quantize", *options.STORAGE, "prefill", *options.DECODING, saved=True)
def ask(
    arguments: Annotated[
        list[str],
        Argument(
            help="Files, folders, an index, or - for standard input; then questions, each answered on its own. "
            "With no question, a conversation starts.",
            metavar="PATH... [QUESTION]...",
        ),
    ],
    question: Annotated[
        list[str] | None, Option("--question", "-q", help="A question, whatever it looks like.")
    ] = None,
    question_file: Annotated[
        list[str] | None, Option(help="A file that holds one question of any length, or - for standard input.")
    ] = None,
    model_name: options.SavedModelName = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    system: options.System = None,
    instruction: Annotated[str, Option(help='What follows each question; "" for nothing.')] = INSTRUCTION,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    min_p: options.MinP = None,
    seed: options.Seed = None,
    repetition_penalty: Annotated[float, Option(help=options.PENALTY_HELP)] = 1.0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of streaming.")] = False,
    **flags: Any,
) -> None:
    """Answer questions about documents or an index."""
    paths, questions = _split(arguments)
    drawing = options.drawing_flags(temperature, top_p=top_p, top_k=top_k, min_p=min_p, seed=seed)
    if [*paths, *(question_file or ())].count("-") > 1:
        raise ValueError("standard input can be read only once; give the others as files")
    saved = next((path for path in paths if path != "-" and is_saved_cache(path)), None)
    if saved and (len(paths) > 1 or include or exclude):
        raise ValueError(f"{saved} is an index, and takes no other files or patterns; index them together")

    from sparse_kv.cli.inputs import gather_sources
    from sparse_kv.documents.sources import read_document

    questions += [*(question or ()), *map(read_document, question_file or ())]
    if not all(each.strip() for each in questions):
        raise ValueError("a question is empty")
    if "-" in paths and not questions:
        raise ValueError("a conversation needs standard input for its questions; give the document as a file")
    sources = None if saved else gather_sources(paths, include, exclude)

    from sparse_kv.cli.answers import Answers
    from sparse_kv.documents.index import Index, with_saved_flags
    from sparse_kv.documents.model import DocumentModel
    from sparse_kv.engine.sampling import SamplingParams

    quiet_libraries()
    params = SamplingParams(temperature, max_new_tokens, repetition_penalty=repetition_penalty, **drawing)
    index = Index.finished(saved) if saved else None
    name, flags = with_saved_flags(index, model_name, flags)
    model = DocumentModel(name, system, instruction, **flags)
    if index and system is not None and model.chat.system != index.settings.get("system"):
        raise ValueError(f"{saved} was made with another system message; give --system to sparse-kv index")
    Answers(model, params, as_json).run(index or sources, questions)  # type: ignore[arg-type]


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns the leading arguments that are paths, and the rest."""
    paths = list(itertools.takewhile(lambda x: x == "-" or os.path.exists(x), arguments))
    if not paths:
        if os.path.exists(arguments[0] + UNFINISHED):
            raise OSError(errno.ENOENT, "Not finished; run the same sparse-kv index again", arguments[0])
        os.stat(arguments[0])
    for each in (questions := arguments[len(paths) :]):
        if LIKE_A_PATH.fullmatch(each):
            note(f"Warning: {each} is taken as a question. Files must exist, and come before the questions.")
    return paths, questions
