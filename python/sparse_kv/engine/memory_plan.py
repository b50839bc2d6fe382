"""Dividing the host's and the GPU's memory. `plan_memory` is a pure function of what was measured and what is asked."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from sparse_kv.core.checks import MAX_TOKENS
from sparse_kv.engine.drafter import draft_lengths
from sparse_kv.engine.options import EngineOptions

# Of the memory that is free once the model has loaded. Pages are taken only as blocks are written.
HOST_SHARE = 0.8
# Idle prefixes go when less is free than this share of it, within these bounds.
RESERVE_SHARE, MIN_RESERVE, MAX_RESERVE = 0.05, 64 << 20, 512 << 20
# Blocks for this many full batches are the most that is computed. The rest would hold only old prefixes.
HOST_BATCHES = 4
# A batch is padded by under a quarter to the size of a graph.
PADDING = 1.25
# Checkpoints may take this share of the blocks' bytes. A regular grid of them takes up to half of that.
CHECKPOINT_SHARE = 0.25
MIN_CHECKPOINTS, MIN_CHECKPOINT_INTERVAL = 16, 256
# A running sequence's recurrent state, the one before it, and the one that the model computes in.
STATE_COPIES = 3
# Of the GPU's memory, the most that the recurrent states of drafts take.
DRAFT_SHARE = 0.05
SHORTEST_STEP = 512
# Every step of a prompt brings all earlier rows across the bus, so from this many steps on they grow, up to a limit.
LONG_STEPS_FROM, MAX_LONG_STEP = 16, 65536


class Savings(NamedTuple):
    """What a plan gives up of its speed, for GPU memory. The last two are fields of CacheOptions."""

    step_tokens: int = MAX_TOKENS
    draft_share: float = DRAFT_SHARE
    small_pieces: bool = False
    low_memory: bool = False


# In the order in which they are tried. Steps of 2,048 tokens still fill a GPU. Decoding suffers most from the last two.
SAVINGS = (
    Savings(),
    Savings(2048),
    Savings(1024, small_pieces=True),
    Savings(1024, 0, small_pieces=True),
    Savings(1024, 0, small_pieces=True, low_memory=True),
    Savings(SHORTEST_STEP, 0, small_pieces=True, low_memory=True),
)


class GpuProfile(NamedTuple):
    """A GPU's memory and what a model needs of it, in bytes.

    The functions' second argument is `low_memory` for a sequence's state, and otherwise `small_pieces`.
    """

    limit: int  # what gpu_memory_utilization allows
    free: int  # of that, beside the weights and all else on the card
    step_bytes: Callable[[int, bool], int]  # the peak of a step of so many tokens
    sequence_bytes: Callable[[int, bool], int]  # the state of a sequence of this length
    buffer_bytes: Callable[[int, bool], int]  # of the transfer ring and of selection, for sequences up to this length
    graph_bytes: Callable[[int], int]  # of the graphs of decode steps, up to so many tokens
    block_bytes: int  # of a block that the GPU keeps
    head_saving: int = 0  # what an output head in 4 bits would free
    hot_bytes: Callable[[int, bool], int] = lambda length, low: 0  # what a long step frees of a sequence's state
    # What so many more tokens add to a step that takes them through a layer at a time. None if the model cannot.
    long_step_bytes: Callable[[int, bool], int] | None = None


class MemoryProfile(NamedTuple):
    """What a plan is made from."""

    max_model_len: int
    may_shorten: bool
    step_tokens: int
    host_free: int
    block_bytes: int  # on the host, in all layers
    state_bytes: int = 0  # of one sequence's recurrent state
    gpu: GpuProfile | None = None


@dataclass(frozen=True)
class MemoryPlan:
    """The limits within which the engine keeps."""

    block_size: int
    host_blocks: int
    sequences: int  # that run at once
    checkpoints: int = MIN_CHECKPOINTS
    checkpoint_interval: int = 0  # in tokens; 0 for a model that needs none to share a prefix
    max_model_len: int = 0
    step_tokens: int = 0
    long_step_tokens: int = 0  # the most of a prompt that is alone, or 0 for no long steps
    draft_tokens: int = 0
    block_bytes: int = 0
    host_reserve: int = 0  # bytes that idle prefixes leave free
    device_blocks: int = 0
    small_pieces: bool = False
    low_memory: bool = False
    int4_head: bool = False
    gpu_limit: int = 0
    gpu_free: int = 0  # of the limit, beside the weights
    gpu_step_bytes: int = 0  # a step's activations, and all buffers
    gpu_sequence_bytes: int = 0  # of one sequence of the full length
    gpu_state_budget: int = 0  # for all sequences' state
    gpu_spare_bytes: int = 0  # up to which that state may grow, with more hot rows
    gpu_retained_bytes: int = 0  # of idle sequences' state, beside a long step

    @property
    def host_tokens(self) -> int:
        return self.host_blocks * self.block_size

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


def plan_memory(options: EngineOptions, profile: MemoryProfile) -> MemoryPlan:
    """Divides the free memory. Without offload, there are no more blocks than the GPU holds."""
    size, state, block = options.block_size, profile.state_bytes, profile.block_bytes
    plan = MemoryPlan(
        size,
        options.num_kvcache_blocks or _host_blocks(options, profile),
        options.max_num_seqs,
        max_model_len=profile.max_model_len,
        step_tokens=profile.step_tokens,
        draft_tokens=options.draft_tokens,
        block_bytes=block,
        host_reserve=min(max(int(RESERVE_SHARE * profile.host_free), MIN_RESERVE), MAX_RESERVE),
        device_blocks=options.num_gpu_blocks or 0,
    )
    if profile.may_shorten:
        plan = replace(plan, max_model_len=min(plan.max_model_len, plan.host_blocks * size))
    if profile.gpu is not None:
        plan = _share_gpu(_fit_one_sequence(plan, options, profile, profile.gpu), options, profile.gpu, state)
        plan = _lengthen_steps(plan, profile.gpu)
    host, kept = plan.host_blocks, min(plan.host_blocks, plan.device_blocks)
    if not options.enable_cpu_offload and kept:
        if (options.num_kvcache_blocks or 0) > kept:
            raise ValueError(
                f"num_kvcache_blocks is {host}, and without enable_cpu_offload needs at most num_gpu_blocks"
            )
        host, kept = kept, kept if profile.gpu else 0
    interval = MIN_CHECKPOINT_INTERVAL if state else 0
    while interval and state > CHECKPOINT_SHARE / 2 * block * interval / size:
        interval *= 2
    return replace(
        plan,
        host_blocks=host,
        device_blocks=kept,
        # A document's checkpoint has its latest rows too, which take about as much as a block.
        checkpoints=max(MIN_CHECKPOINTS, int(CHECKPOINT_SHARE * host * block / (state or block))),
        checkpoint_interval=interval,
        max_model_len=min(plan.max_model_len, host * size) if profile.may_shorten else plan.max_model_len,
    )


def _host_blocks(options: EngineOptions, profile: MemoryProfile) -> int:
    size, state, free = options.block_size, profile.state_bytes, profile.host_free
    total = HOST_SHARE * free if options.cache_gb is None else min(options.cache_gb * 1e9, free)
    rows = min(total / (1 + CHECKPOINT_SHARE * bool(state)), total - MIN_CHECKPOINTS * state)
    if rows < profile.block_bytes:
        least = (profile.block_bytes + MIN_CHECKPOINTS * state) / 1e9
        given = "--cache-gb" if total == (options.cache_gb or 0) * 1e9 else "the host's free memory"
        raise MemoryError(f"the KV cache needs at least {least:.3g} GB, and {given} allows {total / 1e9:.3g}")
    batch = options.max_num_seqs * -(-profile.max_model_len // size)
    return min(int(rows) // profile.block_bytes, HOST_BATCHES * batch, 2**29 // size)


def _fit_one_sequence(plan: MemoryPlan, options: EngineOptions, profile: MemoryProfile, gpu: GpuProfile) -> MemoryPlan:
    """Makes one sequence of the full length fit the GPU.

    It gives up what only costs speed first, then the output head's precision, and then tokens.
    """

    def sized(length: int, savings: Savings) -> MemoryPlan:
        drafts, tokens = options.draft_tokens, min(savings.step_tokens, plan.step_tokens)
        # A draft keeps the recurrent state after each token.
        while (states := drafts * profile.state_bytes) > savings.draft_share * gpu.limit:
            drafts = [0, *draft_lengths(drafts)][-2]
        return replace(
            plan,
            max_model_len=length,
            step_tokens=tokens,
            draft_tokens=drafts,
            small_pieces=savings.small_pieces,
            low_memory=(low := savings.low_memory),
            gpu_limit=gpu.limit,
            gpu_free=gpu.free,
            gpu_step_bytes=gpu.step_bytes(tokens, savings.small_pieces)
            + gpu.buffer_bytes(length, savings.small_pieces)
            + gpu.graph_bytes(drafts + 1)
            + states,
            gpu_sequence_bytes=gpu.sequence_bytes(length, low),
        )

    def missing(each: MemoryPlan) -> int:
        return each.gpu_step_bytes + each.gpu_sequence_bytes - each.gpu_free

    # Ranks take a trial step together, so they cannot each go their own way.
    for savings in SAVINGS[: 1 if options.tensor_parallel_size > 1 else None]:
        if missing(last := sized(plan.max_model_len, savings)) <= 0:
            return last
    if missing(last) <= gpu.head_saving:
        return replace(last, int4_head=True, gpu_free=gpu.free + gpu.head_saving)
    if profile.may_shorten:
        lengths = range(1, last.max_model_len)
        length = bisect_right(lengths, 0, key=lambda each: missing(sized(each, savings)))
        last = sized(max(1, length), savings)
    if missing(last) > 0:
        raise MemoryError(
            f"gpu_memory_utilization is {options.gpu_memory_utilization}, and one sequence needs "
            f"{missing(last) >> 20:,} MiB more; raise it, or lower max_num_batched_tokens or "
            "max_model_len (--context), or quantize the weights (--quantize)"
        )
    return last


def _share_gpu(plan: MemoryPlan, options: EngineOptions, gpu: GpuProfile, state_bytes: int) -> MemoryPlan:
    """Gives sequences what the GPU blocks that are asked for leave, or up to half. Blocks get the rest."""
    longest, empty = plan.gpu_sequence_bytes, gpu.sequence_bytes(0, plan.low_memory)
    left, most = plan.gpu_free - plan.gpu_step_bytes, min(plan.sequences, plan.step_tokens)
    # A batch's graph can be large, since experts' weights are copied for each token.
    while (graphs := max(0, gpu.graph_bytes(most) - gpu.graph_bytes(plan.draft_tokens + 1))) > (left - longest) // 2:
        most //= 2
    left -= graphs
    kept, asked, offload = options.num_gpu_blocks, options.num_kvcache_blocks or 0, options.enable_cpu_offload
    share = left - kept * gpu.block_bytes if offload and kept is not None else left // 2
    share = max(longest, min(share, int(PADDING * most * longest)))
    sequences, fit = max(1, min(most, int(share / PADDING / empty))), (left - share) // gpu.block_bytes
    if (kept or 0) > fit:
        raise MemoryError(f"num_gpu_blocks is {kept}, and {fit} fit within gpu_memory_utilization")
    if not offload and max(1, asked) > fit:
        raise MemoryError(
            f"the cache needs {max(1, asked)} blocks (num_kvcache_blocks), and {fit} fit within "
            "gpu_memory_utilization; pass enable_cpu_offload=True"
        )
    if not offload and kept == 0:
        raise ValueError("num_gpu_blocks is 0, and without enable_cpu_offload needs at least 1")
    if kept is None:
        kept = min(fit, plan.host_blocks, max(asked, plan.sequences * plan.blocks_for(plan.max_model_len)))
    # torch's allocator keeps a step's memory in pieces that the next may not be able to use, so that is left twice.
    spare = left - gpu.step_bytes(plan.step_tokens, plan.small_pieces) - kept * gpu.block_bytes
    spare -= sequences * STATE_COPIES * state_bytes
    return replace(
        plan,
        sequences=sequences,
        gpu_step_bytes=plan.gpu_step_bytes + graphs,
        device_blocks=kept,
        gpu_state_budget=share - int((PADDING - 1) * sequences) * empty,
        gpu_spare_bytes=0 if plan.low_memory else max(0, spare),
    )


def _lengthen_steps(plan: MemoryPlan, gpu: GpuProfile) -> MemoryPlan:
    """Finds the longest step that fits beside one sequence of the full length, in the place of its hot rows."""
    if gpu.long_step_bytes is None or plan.max_model_len <= LONG_STEPS_FROM * plan.step_tokens:
        return plan
    room = plan.gpu_free - plan.gpu_step_bytes - plan.gpu_sequence_bytes - plan.device_blocks * gpu.block_bytes
    room, tokens = room + gpu.hot_bytes(plan.max_model_len, plan.low_memory), MAX_LONG_STEP
    while tokens > plan.step_tokens:
        if (left := room - gpu.long_step_bytes(tokens - plan.step_tokens, plan.small_pieces)) >= 0:
            return replace(plan, long_step_tokens=tokens, gpu_retained_bytes=left)
        tokens //= 2
    return plan
