"""Where a hybrid model takes checkpoints of its recurrent state. A later prompt can share a prefix only up to one."""

from collections.abc import Iterable

from sparse_kv.engine.prefix_cache import MIN_SHARED
from sparse_kv.engine.request import Request

# A recurrent layer is called once more for each checkpoint inside a chunk, so a long chunk takes them more sparsely.
MAX_GRID_CHECKPOINTS_PER_CHUNK = 8
# The tokens with which a chat template opens an answer are at most this many. The next turn may not have them.
OPENING_TOKENS = 16
# Distances from a prompt's end, for a next prompt in which the last message ends otherwise, as with another question.
TAIL_DISTANCES = (256, 1024)


def prompt_boundaries(length: int, message_ends: Iterable[int]) -> list[int]:
    """Returns the lengths from which a prompt's repeat, or the next turn of its chat, is likely to go on."""
    if not (last := sorted(message_ends)[-3:]):
        return [length - 1, length]
    unmarked = last[-1] < length - OPENING_TOKENS  # no message ends after a tool's result in Gemma 4's template
    return [*last, length - 1, *([length - OPENING_TOKENS] if unmarked else [])]


def chunk_checkpoints(request: Request, past: int, end: int, interval: int) -> tuple[int, ...]:
    """Returns the lengths in (past, end] at which a request takes checkpoints: a regular grid, and its boundaries."""
    while end - past > interval * MAX_GRID_CHECKPOINTS_PER_CHUNK:
        interval *= 2
    tail = [len(request.prompt) - distance for distance in TAIL_DISTANCES if distance < interval and request.max_tokens]
    own = [at for at in (*request.boundaries, *tail) if max(past, MIN_SHARED - 1) < at <= end]
    return (*sorted({*range(past - past % interval + interval, end + 1, interval), *own}),)
