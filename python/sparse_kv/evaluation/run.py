"""Scores settings of the engine against the unmodified model, on the same documents and questions."""

import functools
import gc
from collections.abc import Sequence
from typing import Any

from sparse_kv.documents.answering import Progress
from sparse_kv.documents.model import DocumentModel
from sparse_kv.evaluation.readings import Readings
from sparse_kv.evaluation.reference import Reference
from sparse_kv.evaluation.results import Result
from sparse_kv.evaluation.settings import Setting
from sparse_kv.evaluation.subject import Subject
from sparse_kv.evaluation.trials import Exchange, Predictions, Response, Trial

WRITING_TASK = "Write a long, detailed summary of the document."


def score_reference(
    model: DocumentModel, trials: Sequence[Trial], generated: int, seed: int, readings: Readings, progress: Progress
) -> Result:
    """Gives each trial the reference's responses, and one more exchange of `generated` tokens that it writes."""
    chat, reference = model.chat, Reference(model)
    result = Result(len(trials[0].document.ids), "dense", None, "exact")
    readings.identify(reference.weights)
    for trial_seed, trial in enumerate(trials, seed):
        if generated:
            asked = chat.follow_up(WRITING_TASK) if trial.turns else chat.encode(f"\n\n{WRITING_TASK}") + chat.after
            trial.exchanges.append(Exchange("generation", asked, []))
        facts = [trial.context, [(x.prompt, x.forced, x.answer_tokens) for x in trial.exchanges], generated, trial_seed]
        compute = functools.partial(_respond, reference, trial, generated, trial_seed)
        trial.exchanges[-1].forced, responses = readings.remember(facts, compute)
        trial.reference = [Response(answer, Predictions(*predictions)) for answer, *predictions in responses]
        result.record(chat.tokenizer, trial, trial.reference)
        progress(len(trial.document.ids))
    return result


def _respond(reference: Reference, trial: Trial, generated: int, seed: int) -> Any:
    """Returns the last exchange's forced tokens, which the reference may write, and its responses as plain tuples."""
    reference.read(trial.context)
    last = trial.exchanges[-1]
    if generated:
        last.forced = reference.write(last.prompt, generated + 1, seed)
    return last.forced, [(answer, *predictions) for answer, predictions in reference.respond(trial.exchanges)]


def score_setting(
    model: DocumentModel,
    setting: Setting,
    trials: Sequence[Trial],
    readings: Readings,
    progress: Progress,
    parallel: int = 1,
) -> Result:
    """Starts an engine under a setting, and scores its responses to trials that have the reference's."""
    gc.collect()  # the model before this one may be held by a cycle
    result = Result(len(trials[0].document.ids), setting.selector, setting.budget, setting.kv_type)
    result.kv_type += f", values {model.options.v_type}" if model.options.v_type else ""
    result.extend_tokens = setting.options.get("extend_tokens", 1)
    subject = Subject(model, setting, max(trial.max_tokens for trial in trials), parallel)
    try:
        for trial in trials:
            density = subject.read(trial, readings, progress)
            result.density += [density] * setting.prefills_sparsely
            result.record(model.chat.tokenizer, trial, subject.respond(trial.exchanges))
            for mass, tokens in filter(None, (subject.kept(x) for x in trial.exchanges if x.kind == "text")):
                result.mass.append(mass)
                result.budget = setting.budget or max(result.budget or 0, tokens)  # a policy has none of its own
    finally:
        subject.engine.close()
    return result
