"""sparse-kv eval."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sparse_kv.cli import options
from sparse_kv.cli.output import can_plot, note, quiet_libraries, write_json
from sparse_kv.core.defaults import DEFAULT_MODEL, PLAIN_Q4

LONGEST_EXCHANGE = 200  # tokens of a task's question and answer
BUDGETS, SELECTORS, FORMATS = "auto,1/64", "SKETCH,EXACT,QUEST,WINDOW", f"Q8_0,Q4_0,{PLAIN_Q4}"


def _list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def evaluate(
    model_name: options.ModelName = DEFAULT_MODEL,
    text: Annotated[str | None, Option(help="Your own text file.", show_default="Python's language reference")] = None,
    lengths: Annotated[str, Option(help="Document lengths in tokens, separated by commas.")] = "2000,7000",
    budgets: Annotated[str | None, Option(help="Tokens, shares of the length, or auto.", show_default=BUDGETS)] = None,
    selectors: Annotated[
        str | None, Option(help="Anchor types, EXACT (top-k) or WINDOW.", show_default=SELECTORS)
    ] = None,
    kv_type: options.KvType = "Q8_0",
    formats: Annotated[str | None, Option(help="Formats to score under dense attention.", show_default=FORMATS)] = None,
    policy: Annotated[str, Option(help="Policies as module:Class. The defaults then shrink to SKETCH at auto.")] = "",
    prefill: Annotated[str, Option(help="sketch, minference, xattn: alone and before each selector.")] = "",
    documents: Annotated[int, Option(min=1, help="Documents per length; each adds 47 cases.")] = 1,
    text_tokens: Annotated[int, Option(min=2, help="Tokens of the text to force after each document.")] = 256,
    generate: Annotated[int, Option(min=0, help="Tokens that the dense model writes, to be forced.")] = 1000,
    seed: Annotated[int, Option(min=0, help="For the tasks and the generation.")] = 0,
    output: Annotated[Path, Option("--output", "-o", help="A folder for the table, JSON and plots.")] = Path("eval"),
    device: options.Device = "auto",
    threads: options.Threads = None,
    dtype: options.Dtype = "auto",
    context: options.Context = None,
    readings: Annotated[Path | None, Option(help="A folder that keeps the dense readings for later runs.")] = None,
    extend_tokens: Annotated[
        str, Option(help="The longest questions that SKETCH reads sparsely, separated by commas; 1 for none.")
    ] = "1",
    turns: Annotated[int, Option(min=0, help="Short turns of conversation that come before the questions.")] = 0,
    quantize: Annotated[
        str | None, Option(help="int8 or int4: score those weights too. The defaults then shrink.")
    ] = None,
) -> None:
    """Compare sparse settings with dense attention on your model."""
    from sparse_kv.documents.sources import read_document
    from sparse_kv.documents.text import filler

    source = filler() if text is None else read_document(text)

    from sparse_kv.bench import machine
    from sparse_kv.cli.progress import progress_bar
    from sparse_kv.core import checks
    from sparse_kv.documents.model import Model
    from sparse_kv.evaluation import report, run, tasks
    from sparse_kv.evaluation.readings import Readings
    from sparse_kv.evaluation.settings import policy_settings, quantized_settings, settings_for
    from sparse_kv.hf.cache import SparseCache

    if not _list(lengths) or not all(part.isdecimal() and int(part) >= tasks.SHORTEST for part in _list(lengths)):
        raise ValueError(f"lengths is {lengths!r}, and needs numbers of at least {tasks.SHORTEST}")
    if not _list(extend_tokens) or not all(part.isdecimal() for part in _list(extend_tokens)):
        raise ValueError(f"extend-tokens is {extend_tokens!r}, and needs numbers of tokens")
    extends = list(dict.fromkeys(map(int, _list(extend_tokens))))
    defaults = ("SKETCH", "auto", "") if policy or prefill or quantize else (SELECTORS, BUDGETS, FORMATS)
    selector_names, budget_texts, format_names = (
        _list(default if given is None else given)
        for given, default in zip((selectors, budgets, formats), defaults, strict=True)
    )
    plans = {
        n: settings_for(n, selector_names, budget_texts, kv_type, format_names, extends)
        for n in map(int, _list(lengths))
    }
    for plan in plans.values():
        sparse = [x for x in plan if x.budget is not None]
        plan += policy_settings(_list(policy), _list(prefill), kv_type, sparse)
        plan += (
            [] if quantize is None else quantized_settings(checks.quantization("quantize", quantize), kv_type, sparse)
        )
    if not all(plans.values()):
        raise ValueError("there is nothing to compare: give selectors and budgets, or formats")
    quiet_libraries()
    model = Model(model_name, device, threads, dtype=dtype, context=context)
    after = max(generate + 32, text_tokens, LONGEST_EXCHANGE)
    model.check_fits("the longest document and what follows it take", max(plans) + after)
    for setting in (setting for plan in plans.values() for setting in plan):
        SparseCache(model.config, **setting.options)  # refuses a bad one before the long wait
    prose = model.chat.encode(source)
    if len(prose) < max(plans):
        note(f"The text has {len(prose):,} tokens, so longer documents repeat it, which makes it easier to predict.")
    output.mkdir(parents=True, exist_ok=True)

    rows: list[report.Row] = []
    reader = Readings(model, readings)
    for length, settings in plans.items():
        made = [tasks.make_document(model.chat, prose, length, text_tokens, seed + i) for i in range(documents)]
        talks = [tasks.make_turns(model.chat, document, turns, seed + i) for i, document in enumerate(made)]
        talk = max(sum(len(turn.prompt + turn.answer) for turn in each) for each in talks)
        model.check_fits("a document, its turns and what follows them take", length + talk + after)
        passes = len({id(setting.prefill) for setting in settings} | {id(None)}) + (quantize is not None)
        with progress_bar(f"Reading and scoring {length:,}", passes * documents * length) as progress:
            for results in run.evaluate(model, reader, made, settings, generate, seed, progress, turns):
                latest = report.summarize(results)
                write_json(
                    output / "results.json", {"model": model_name, "machine": machine.describe(), "rows": rows + latest}
                )
        rows += latest
    (output / "results.md").write_text(report.table(rows), encoding="utf-8")
    print(report.table(rows), end="")
    if can_plot():
        report.plot_scores(rows, output / "scores.png")
        report.plot_needles(rows, output / "needles.png")
    note(f"Wrote the results to {output}")
