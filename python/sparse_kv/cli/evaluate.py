"""sparse-kv eval."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sparse_kv.cli import options
from sparse_kv.cli.output import can_plot, note, quiet_libraries, write_json
from sparse_kv.core.defaults import DEFAULT_MODEL, PLAIN_Q4

WRITING_PROMPT = 48  # tokens, at most
BUDGETS, SELECTORS, FORMATS = "auto,1/64", "SKETCH,EXACT,QUEST,WINDOW", f"Q8_0,Q4_0,{PLAIN_Q4}"


def _list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


@options.model_argument
@options.engine_flags(*options.LOADING, "kv_type", "v_type")
def evaluate(
    model_name: options.ModelName = DEFAULT_MODEL,
    text: Annotated[str | None, Option(help="Your own text file.", show_default="Python's language reference")] = None,
    lengths: Annotated[str, Option(help="Document lengths in tokens, separated by commas.")] = "2000,7000",
    budgets: Annotated[str | None, Option(help="Tokens, shares of the length, or auto.", show_default=BUDGETS)] = None,
    selectors: Annotated[
        str | None, Option(help="Anchor types, EXACT (top-k) or WINDOW.", show_default=SELECTORS)
    ] = None,
    formats: Annotated[str | None, Option(help="Formats to score under dense attention.", show_default=FORMATS)] = None,
    policy: Annotated[str, Option(help="Policies as module:Class. The defaults then shrink to SKETCH at auto.")] = "",
    prefill: Annotated[str, Option(help="sketch, minference, xattn: alone and before each selector.")] = "",
    documents: Annotated[int, Option(min=1, help="Documents per length; each has 47 cases, and --cases more.")] = 1,
    text_tokens: Annotated[int, Option(min=2, help="Tokens of the text to force after each document.")] = 256,
    generate: Annotated[int, Option(min=0, help="Tokens that the dense model writes, to be forced.")] = 1000,
    seed: Annotated[int, Option(min=0, help="For the tasks and the generation.")] = 0,
    output: Annotated[Path, Option("--output", "-o", help="A folder for the table, JSON and plots.")] = Path("eval"),
    readings: Annotated[Path | None, Option(help="A folder that keeps what was read densely, for later runs.")] = None,
    extend_tokens: Annotated[
        str, Option(help="The longest questions that SKETCH reads sparsely, separated by commas; 1 for none.")
    ] = "1",
    turns: Annotated[int, Option(min=0, help="Short turns of conversation that come before the questions.")] = 0,
    quantize: Annotated[
        str | None, Option(help="int8 or int4: score those weights too. The defaults then shrink.")
    ] = None,
    cases: Annotated[
        int | None,
        Option(min=0, help="Look-ups among similar keys in each document.", show_default="1 per 200 tokens past 8,000"),
    ] = None,
    parallel: Annotated[int, Option(min=1, help="Questions at a time, as from a server's clients. 8 is quicker.")] = 1,
    **flags: Any,
) -> None:
    """Compare sparse settings with your unmodified, dense model."""
    from sparse_kv.documents.sources import read_document
    from sparse_kv.documents.text import filler

    source = filler() if text is None else read_document(text)

    from sparse_kv.bench import machine
    from sparse_kv.cli.progress import progress_bar
    from sparse_kv.core import checks
    from sparse_kv.documents.model import DocumentModel
    from sparse_kv.evaluation import report, run, settings, tasks
    from sparse_kv.evaluation.readings import Readings
    from sparse_kv.evaluation.trials import Trial

    if not _list(lengths) or not all(part.isdecimal() and int(part) >= tasks.SHORTEST for part in _list(lengths)):
        raise ValueError(f"lengths is {lengths!r}, and needs numbers of at least {tasks.SHORTEST}")
    if not _list(extend_tokens) or not all(part.isdecimal() for part in _list(extend_tokens)):
        raise ValueError(f"extend-tokens is {extend_tokens!r}, and needs numbers of tokens")
    checks.integer("cases", cases or 0, 0, tasks.MAX_CASES)
    kv_type, extends = flags.pop("kv_type"), list(dict.fromkeys(map(int, _list(extend_tokens))))
    defaults = ("SKETCH", "auto", "") if policy or prefill or quantize else (SELECTORS, BUDGETS, FORMATS)
    selector_names, budget_texts, format_names = (
        _list(default if given is None else given)
        for given, default in zip((selectors, budgets, formats), defaults, strict=True)
    )
    plans = {
        n: settings.settings_for(n, selector_names, budget_texts, kv_type, format_names, extends)
        for n in map(int, _list(lengths))
    }
    if not (all(plans.values()) or policy or prefill or quantize):
        raise ValueError("there is nothing to compare: give selectors and budgets, or formats")
    quiet_libraries()
    model = DocumentModel(model_name, **flags)
    model.check_fits("the longest document takes", max(plans))
    prose, trials = model.chat.encode(source), dict[int, list[Trial]]()
    for length, plan in plans.items():
        sparse = [x for x in plan if x.budget is not None]
        plan += settings.policy_settings(_list(policy), kv_type)
        plan += settings.prefill_settings(_list(prefill), length, model.device.type, kv_type, sparse)
        if quantize is not None:
            plan += settings.quantized_settings(checks.quantization("quantize", quantize), kv_type, sparse)
        for setting in plan:
            model.with_options(**setting.options).cache_options()  # refuses a bad one before the long wait
        seeds = range(seed, seed + documents)
        trials[length] = [Trial.make(model.chat, prose, length, text_tokens, cases, turns, each) for each in seeds]
        longest = max(max(x.max_tokens, len(x.context) + WRITING_PROMPT + generate) for x in trials[length])
        model.check_fits("a document, its turns and what follows them take", longest)
    if len(prose) < max(plans):
        note(f"The text has {len(prose):,} tokens, so longer documents repeat it, which makes it easier to predict.")
    output.mkdir(parents=True, exist_ok=True)

    rows: list[report.Row] = []
    for length, plan in plans.items():
        with (
            tempfile.TemporaryDirectory(prefix="readings-", dir=output) as scratch,
            progress_bar(f"Reading and scoring {length:,}", (len(plan) + 1) * documents * length) as progress,
        ):
            # Settings that store the same rows share a reading. A GPU reads about as fast as a disk would.
            kept = Readings(readings or (Path(scratch) if model.device.type == "cpu" and len(plan) > 1 else None))
            results = [run.score_reference(model, trials[length], generate, seed, kept, progress)]
            for setting in plan:
                results.append(run.score_setting(model, setting, trials[length], kept, progress, parallel))
                latest = rows + report.summarize(results)
                write_json(
                    output / "results.json", {"model": model_name, "machine": machine.describe(), "rows": latest}
                )
        rows = latest
    (output / "results.md").write_text(report.table(rows), encoding="utf-8")
    print(report.table(rows), end="")
    if can_plot():
        report.plot_scores(rows, output / "scores.png")
        report.plot_needles(rows, output / "needles.png")
    note(f"Wrote the results to {output}")
