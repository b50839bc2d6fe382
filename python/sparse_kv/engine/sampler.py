"""Choosing the next tokens of a batch."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sparse_kv.engine.outputs import TokenLogprobs
from sparse_kv.engine.sampling import SamplingMetadata

# Draws are made in float64, on this many logits at a time.
MAX_DRAWN_LOGITS = 1 << 23
FAILED = -1


class Sample(NamedTuple):
    """A chosen token, or FAILED where no logit is finite."""

    token_id: int
    logprobs: TokenLogprobs | None = None


def sample(logits: torch.Tensor, metadata: Sequence[SamplingMetadata]) -> list[Sample]:
    """Chooses a token for each row of [requests, vocabulary]. Log-probabilities are the model's own, as in vLLM."""
    scores = logits
    if adjusted := [row for row, each in enumerate(metadata) if each.params.penalizes or each.allowed is not None]:
        scores = logits.to(torch.float32, copy=True)
        for row in adjusted:
            _adjust(scores[row], metadata[row])
    peaks, tokens = scores.max(-1)
    drawn, step = (
        [row for row, each in enumerate(metadata) if each.params.temperature],
        MAX_DRAWN_LOGITS // logits.shape[1],
    )
    for first in range(0, len(drawn), step):
        rows = drawn[first : first + step]
        index = _sent(rows, tokens)
        tokens[index] = _draw(scores[index].double() - peaks[index, None], [metadata[row] for row in rows])
    if given := {row: each.given for row, each in enumerate(metadata) if each.given is not None}:
        tokens[_sent(list(given), tokens)] = _sent(list(given.values()), tokens)
    chosen = tokens.where(peaks.isfinite(), FAILED).tolist()
    return [
        Sample(
            token,
            None
            if (count := each.params.logprobs) is None or token == FAILED
            else _logprobs(logits[row], token, count),
        )
        for row, (token, each) in enumerate(zip(chosen, metadata, strict=True))
    ]


def _sent(values: list[Any], like: torch.Tensor) -> torch.Tensor:
    """Makes a tensor without waiting for a GPU, so that the sampler's kernels are queued while the model's run."""
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)


def _adjust(scores: torch.Tensor, metadata: SamplingMetadata) -> None:
    """Applies a request's penalties and its constraint to [vocabulary], in place."""
    params, device = metadata.params, scores.device
    generated = torch.tensor(list(metadata.counts), dtype=torch.int64, device=device)
    if metadata.prompt_set is not None:
        seen = torch.cat([torch.from_numpy(metadata.prompt_set).to(generated), generated])
        own, largest = scores[seen].double(), torch.finfo(scores.dtype).max
        penalized = own.where(own <= 0, own / params.repetition_penalty).where(
            own >= 0, own * params.repetition_penalty
        )
        scores[seen] = penalized.clamp(-largest, largest).where(own.isfinite(), own).float()
    counts = torch.tensor(list(metadata.counts.values()), dtype=torch.float32, device=device)
    scores[generated] -= params.presence_penalty + params.frequency_penalty * counts
    if metadata.allowed is not None:
        scores.masked_fill_(torch.from_numpy(~metadata.allowed).to(device), -torch.inf)


def _draw(below_peak: torch.Tensor, metadata: Sequence[SamplingMetadata]) -> torch.Tensor:
    """Draws from each row of float64 logits whose largest is 0, by inverting its distribution at the row's uniform."""
    size, columns = below_peak.shape[1], []
    for params, uniform, *_ in metadata:
        top_k = params.top_k if params.top_k > 0 else size
        columns.append([max(params.temperature, sys.float_info.min), params.min_p, top_k, params.top_p, uniform])
    temperature, min_p, top_k_column, top_p, uniforms = _sent(columns, below_peak).split(1, 1)
    weights = (below_peak / temperature).exp_()
    weights *= weights >= min_p
    if any(each.params.top_k > 0 or each.params.top_p < 1 for each in metadata):
        ranked, order = weights.sort(descending=True, stable=True)
        ranked *= torch.arange(size, device=ranked.device) < top_k_column
        totals = ranked.cumsum(1)
        weights.scatter_(1, order, ranked * ((totals - ranked < top_p * totals[:, -1:]) | (top_p == 1)))
    totals = weights.cumsum(1)
    return torch.searchsorted(totals, totals[:, -1:] * uniforms, right=True)[:, 0].clamp(max=size - 1)


def _logprobs(logits: torch.Tensor, token: int, count: int) -> TokenLogprobs:
    logprobs = logits.float().log_softmax(-1)
    values, ids = logprobs.topk(min(count, len(logprobs)))
    return TokenLogprobs(token, logprobs[token].item(), list(zip(ids.tolist(), values.tolist(), strict=True)))
