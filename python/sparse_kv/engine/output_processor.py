"""Turning a request's new tokens into its outputs: their text, and whether the answer has ended."""

import dataclasses
from collections.abc import Collection, Sequence

from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.request import Request
from sparse_kv.engine.sampler import FAILED, Sample

NOT_FINITE = "the model's logits are not finite; try dtype 'bfloat16' or 'float32'"


def progress_output(request: Request) -> RequestOutput:
    """Reports how far a request has come, with no new token."""
    return RequestOutput(
        request.id,
        logprobs=None if request.params.logprobs is None else [],
        prompt_tokens=len(request.prompt),
        cached_tokens=request.cached_tokens,
        matched_tokens=request.matched_tokens,
        computed_tokens=request.computed,
        finish_reason="length" if not request.max_tokens and request.computed == len(request) else None,
    )


def error_output(request: Request, error: Exception) -> RequestOutput:
    error.request_id = request.id  # type: ignore[attr-defined]
    return dataclasses.replace(progress_output(request), error=error, finish_reason="error")


def scored_output(request: Request, samples: Sequence[Sample]) -> RequestOutput:
    """Reports the log-probabilities of a prompt's next tokens."""
    if any(sample.token_id == FAILED for sample in samples):
        return error_output(request, ValueError(NOT_FINITE))
    request.unscored -= len(samples)
    return dataclasses.replace(progress_output(request), prompt_logprobs=[x.logprobs for x in samples if x.logprobs])


def token_output(request: Request, sample: Sample, eos_token_ids: Collection[int]) -> RequestOutput:
    """Appends a request's new token, and reports it."""
    token, output = sample.token_id, progress_output(request)
    if token == FAILED:
        return error_output(request, ValueError(NOT_FINITE))
    request.append(token)
    output.token_ids, output.logprobs = [token], None if sample.logprobs is None else [sample.logprobs]
    ended = token in eos_token_ids and not request.params.ignore_eos
    reason = "stop" if ended else "length" if len(request.output) == request.max_tokens else None
    try:
        if request.detokenizer is not None:
            output.text = request.detokenizer.add([] if ended else [token], last=reason is not None)
            output.stop_string = request.detokenizer.stop_string
        output.finish_reason = reason if output.stop_string is None else "stop"
        if request.constraint is not None and output.finish_reason is None:
            request.constraint.advance(token)
    except Exception as error:
        return error_output(request, error)
    return output
