"""Capturing one sequence's graphs at start-up, so that the first question is as quick as the later ones."""

import torch

from sparse_kv.attention.batch import BatchEntry, ForwardBatch, Mode
from sparse_kv.cache.sequence import Sequence
from sparse_kv.gpu.sizes import padded_tokens
from sparse_kv.models.runner import ModelRunner

PROMPT_TOKENS = 2


@torch.no_grad()
def warm_up(runner: ModelRunner, draft_lengths: list[int]) -> None:
    """Runs a decode, each length of draft and each size of extend step twice, on a sequence that it then drops."""
    backend, store = runner.backend, runner.backend.cache.store
    options, sequence = store.options, Sequence(store)
    extends = options.extend_tokens > 1 and options.can_extend
    sizes = {padded_tokens(count): count for count in range(options.extend_tokens, 0, -1) if extends}
    steps = [(Mode.DECODE, 1 + length) for length in (0, *draft_lengths)] + [(Mode.EXTEND, x) for x in sizes.values()]
    room = min(options.max_seq_len, store.native.free_blocks() * options.block_size) - PROMPT_TOKENS

    def run(mode: Mode, count: int) -> None:
        entry = BatchEntry(sequence, sequence.length, count, mode, draft=mode is Mode.DECODE and count > 1)
        batch, token_ids = ForwardBatch((entry,)), torch.zeros(count, dtype=torch.int64, device=runner.device)
        runner.run(batch, token_ids, [0]).commit()
        backend.synchronize()

    if room < 1:
        return
    run(Mode.PREFILL, PROMPT_TOKENS)
    for mode, count in (step for step in steps for _ in range(2) if step[1] <= room):
        run(mode, count)
        sequence.truncate(PROMPT_TOKENS)
    for device in backend.devices.values() if extends else ():
        device.reserve_extend(options.max_seq_len, options.extend_tokens)
    sequence.gpu.clear()
    sequence.truncate(0)
