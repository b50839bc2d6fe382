"""Quality and speed of a real model over long documents, through the engine at the commands' settings.

python bench/real_weights.py HuggingFaceTB/SmolLM3-3B --text book.txt --lengths 63000 129000 --context 131072

Quality is scored as in `sparse-kv eval`, for each length and for all of them together. "noise" is the unmodified model
again, with another attention kernel, so it differs from the reference only in rounding. Speed needs a GPU.
"""

import argparse
import functools
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

import harness
from asking import Asker
from sparse_kv import prepare
from sparse_kv.cli.output import quiet_libraries, write_json
from sparse_kv.core.defaults import EXTEND_TOKENS
from sparse_kv.documents.answering import Document
from sparse_kv.documents.model import DocumentModel
from sparse_kv.documents.sources import read_document
from sparse_kv.engine.engine import Engine
from sparse_kv.evaluation import report, run, settings
from sparse_kv.evaluation.readings import Readings
from sparse_kv.evaluation.reference import SHORT_KERNELS, Reference
from sparse_kv.evaluation.results import Drift, Result
from sparse_kv.evaluation.trials import Trial
from sparse_kv.models import hook

TEXT_TOKENS, GENERATED, ESSAY_TOKENS = 128, 128, 200
ESSAY = "Write a long essay on the people in the document, and on what happens to them."


def setting_named(name: str, length: int, model: DocumentModel) -> settings.Setting:
    """Makes "defaults", or one of changes joined by "+": "extend", "prefill", a format, a multiple of the budget."""
    parts, usual = name.split("+"), settings.parse_budget("auto", length)
    budget = next((str(round(float(x[:-1]) * usual)) for x in parts if x.endswith("x")), "auto")
    kv_type = next((x for x in parts if not x.islower()), "Q8_0")
    own = settings.settings_for(length, ["SKETCH"], [budget], kv_type, [], [EXTEND_TOKENS if "extend" in parts else 1])
    if "prefill" in parts:
        own = settings.prefill_settings(["sketch"], length, model.device.type, kv_type, own)
    return own[-1]


def score_noise(model: DocumentModel, trials: list[Trial]) -> Result:
    reference, result = Reference(model, SHORT_KERNELS), Result(len(trials[0].document.ids), "noise", None, "rounded")
    for trial in trials:
        reference.read(trial.context)
        result.record(model.chat.tokenizer, trial, reference.respond(trial.exchanges))
    return result


def quality(
    model: DocumentModel, prose: list[int], length: int, cases: int, documents: int, args: argparse.Namespace
) -> list[Result]:
    """Returns the reference's result, and then each setting's."""
    seeds, readings, start = range(args.seed, args.seed + documents), Readings(args.readings), time.perf_counter()
    trials = [Trial.make(model.chat, prose, length, TEXT_TOKENS, cases, args.turns, seed) for seed in seeds]
    results = [run.score_reference(model, trials, GENERATED, args.seed, readings, lambda _: None)]
    print(f"The reference took {time.perf_counter() - start:.0f} s.", flush=True)
    for name in args.settings:
        if name == "noise":
            results.append(score_noise(model, trials))
        else:
            setting = setting_named(name, length, model)
            results.append(run.score_setting(model, setting, trials, Readings(), lambda _: None, args.parallel))
        rows = report.summarize(results)
        write_json(args.output / f"real_weights_{length}.json", rows)
        print(f"After {time.perf_counter() - start:.0f} s:", report.table([rows[0], rows[-1]]), flush=True)
    return results


def pooled(results: tuple[Result, ...]) -> Result:
    """Joins one setting's results at several lengths."""
    whole = Result(0, results[0].selector, None, results[0].kv_type, results[0].extend_tokens)
    for result in results:
        for name in ("questions", "verbatim", "mass", "density"):
            getattr(whole, name).extend(getattr(result, name))
    for kind in whole.drift:
        whole.drift[kind] = Drift(*map(sum, zip(*(astuple(result.drift[kind]) for result in results), strict=True)))
    return whole


def with_document(
    model: DocumentModel, ids: list[int], measure: Callable[[Asker], dict[str, Any]], **fields: Any
) -> Any:
    """Starts an engine as `ask` does. Returns its time to read a document, and `measure`'s figures."""
    gc.collect()
    engine: Engine = model.engine(len(ids) + 2 * ESSAY_TOKENS, **fields)
    try:
        (document := Document(model, engine)).read(ids, lambda _: None)
        (asker := Asker(engine)).document = np.array(ids, np.int32)
        return {"reading_s": document.seconds} | measure(asker)
    finally:
        engine.close()


def speed(model: DocumentModel, ids: list[int], out: harness.Report) -> None:
    question = model.chat.question(ESSAY)

    def essay(asker: Asker) -> dict[str, Any]:
        answers = [asker.ask(question, ESSAY_TOKENS, ignore_eos=True) for _ in range(3)]
        rate = statistics.median(answer.tokens_per_second for answer in answers)
        return {"tokens_per_s": rate, "first_token_s": statistics.median(answer.first_seconds for answer in answers)}

    def fetched(asker: Asker) -> dict[str, Any]:
        shares: dict[int, list[float]] = {}

        def attend(module: Any, q: torch.Tensor, *rest: Any, **more: Any) -> Any:
            output = hook.attention(module, q, *rest, **more)
            if q.shape[2] == 1:
                shares.setdefault(module.layer_idx, []).append(harness.fetched(asker.engine.executor.worker.backend))
            return output

        AttentionInterface.register(hook.NAME, attend)
        asker.ask(question, ESSAY_TOKENS, ignore_eos=True)
        AttentionInterface.register(hook.NAME, hook.attention)
        layers = [statistics.fmean(steps[1:]) for steps in shares.values()]  # nothing is hot at the first step
        return {"fetched": statistics.fmean(layers), "in_the_worst_layer": max(layers)}

    out.add(tokens=len(ids), what="the defaults", **with_document(model, ids, essay))
    sparse = {"prefill": "sketch", "extend_tokens": EXTEND_TOKENS}
    out.add(tokens=len(ids), what="sparse reading and questions", **with_document(model, ids, essay, **sparse))
    with harness.no_spare_memory():
        out.add(tokens=len(ids), what="no spare memory", **with_document(model, ids, essay))
        out.add(
            tokens=len(ids), what="no spare memory, eager", **with_document(model, ids, fetched, enforce_eager=True)
        )
    peer = harness.dense_token_seconds(prepare(model.weights), len(ids))
    del model.weights
    out.add(tokens=len(ids), what="dense, cache in GPU memory", tokens_per_s=1e3 / peer["ms"], kernel=peer["kernel"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--text", required=True, help="real prose, as long as the longest document")
    parser.add_argument("--lengths", type=int, nargs="+", required=True)
    parser.add_argument("--context", type=int, help="for the lengths past the model's own")
    parser.add_argument("--cases", type=int, nargs="+", default=[400], help="look-ups a document; one, or one a length")
    parser.add_argument("--documents", type=int, nargs="+", default=[2], help="one number, or one a length")
    parser.add_argument("--turns", type=int, default=0, help="of conversation, before the questions")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--settings",
        nargs="*",
        default=["noise", "defaults", "extend", "prefill+extend"],
        help="also a format, such as BF16, or a multiple of the budget, such as 2x",
    )
    parser.add_argument("--speed", action="store_true", help="time an essay too, and count the rows that are fetched")
    parser.add_argument("--parallel", type=int, default=8)
    parser.add_argument("--readings", type=Path, help="a folder that keeps the reference's responses")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    quiet_libraries()
    make = functools.partial(DocumentModel, args.model, device=args.device, threads=args.threads)
    out, own, by_length = harness.Report(args.output, "real_weights"), make(), []
    prose = own.chat.encode(read_document(args.text))
    for length, cases, documents in np.transpose(
        np.broadcast_arrays(args.lengths, args.cases, args.documents)
    ).tolist():
        model = own if length < own.context else make(context=args.context)
        if args.settings:
            by_length.append(quality(model, prose, length, cases, documents, args))
        if args.speed:
            speed(model, model.chat.before + prose[:length], out)
    if len(by_length) > 1:
        rows = report.summarize([pooled(results) for results in zip(*by_length, strict=True)])
        write_json(args.output / "real_weights_all.json", rows)
        print("All lengths together:", report.table(rows))


if __name__ == "__main__":
    main()
