"""Capturing one sequence's graphs at start-up, so that the first answer is as quick as the later ones."""

import torch

from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.cache.sequence import Sequence
from sparse_kv.models.runner import ModelRunner

PROMPT_TOKENS = 2


@torch.no_grad()
def warm_up(runner: ModelRunner, draft_lengths: list[int]) -> None:
    """Runs a decode and each length of draft twice, on a sequence that it then drops.

    The longest draft goes first, so that the others share its room for recurrent states.
    """
    backend, store = runner.backend, runner.backend.cache.store
    options, sequence = store.options, Sequence(store)
    room = min(options.max_seq_len, store.native.free_blocks() * options.block_size) - PROMPT_TOKENS

    def run(mode: Mode, count: int) -> None:
        entry = BatchEntry(sequence, sequence.length, count, mode, draft=mode is Mode.DECODE and count > 1)
        batch, token_ids = ForwardBatch((entry,)), torch.zeros(count, dtype=torch.int64, device=runner.device)
        runner.run(batch, token_ids, [0]).commit()
        backend.synchronize()

    if room < 1:
        return
    run(Mode.PREFILL, PROMPT_TOKENS)
    for count in (1 + length for length in (*reversed(draft_lengths), 0) for _ in range(2) if length < room):
        run(Mode.DECODE, count)
        sequence.truncate(PROMPT_TOKENS)
    sequence.gpu.clear()
    sequence.truncate(0)
