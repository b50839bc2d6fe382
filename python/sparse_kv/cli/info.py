"""sparse-kv info."""

import contextlib
from typing import Annotated, Any

from typer import Option

from sparse_kv.cli import options
from sparse_kv.cli.output import quiet_libraries
from sparse_kv.engine.options import FLAGS

SHORT_CONTEXT = 1024


@options.model_argument
@options.engine_flags(*options.LOADING, "quantize", *options.STORAGE, *options.DECODING)
def info(
    model_name: Annotated[
        str | None, Option("--model", "-m", help="Load this model, and show its memory plan.")
    ] = None,
    **flags: Any,
) -> None:
    """Describe this machine, and with a model say how many tokens fit, and how fast it can be."""
    if model_name is None and any(str(value) != str(FLAGS[name].default) for name, value in flags.items()):
        raise ValueError("info's options describe a model; name one with --model")

    from sparse_kv.bench import machine, traffic
    from sparse_kv.engine.engine import Engine
    from sparse_kv.engine.model import Model

    for name, value in (machine.describe() | machine.limits()).items():
        print(f"{name}: {value}", flush=True)
    if model_name is None:
        return
    quiet_libraries()
    with contextlib.closing(Engine(model := Model(model_name, **flags))) as engine:
        plan, cache = engine.plan, engine.info.cache
        lengths = sorted({min(SHORT_CONTEXT, plan.max_model_len), plan.max_model_len})
        reads = {length: traffic.traffic_of(engine.info.weights, cache, length) for length in lengths}
        threads = cache.workers.threads
    longest = plan.blocks_for(plan.max_model_len) * plan.block_bytes
    print(f"model: {model_name} on {model.device}, with a context of {model.context:,} tokens")
    print(f"tokens that fit: {plan.max_model_len:,}, in {longest / 1e9:.2f} GB of host memory")
    print(f"KV cache: up to {plan.host_tokens:,} tokens, in {plan.host_blocks * plan.block_bytes / 1e9:.2f} GB")
    print(f"steps: {plan.step_tokens:,} tokens, {plan.sequences} requests, drafts of {plan.draft_tokens} tokens")
    if plan.gpu_limit:
        parts = {"the weights and all else": plan.gpu_limit - plan.gpu_free, "a step": plan.gpu_step_bytes}
        parts["the longest sequence"] = plan.gpu_sequence_bytes
        parts["left"] = plan.gpu_limit - sum(parts.values())
        print("GPU memory, GiB:", ", ".join(f"{name} {size / 2**30:.2f}" for name, size in parts.items()))
    if plan.max_model_len < model.context:
        print("for more: --quantize frees the weights' memory, and --kv-type Q4_0 halves the cache")
    rates = traffic.measure_bandwidths(model.device, threads)
    print(f"bandwidth, GB/s: memory {rates.memory / 1e9:.0f}" + (f", bus {rates.bus / 1e9:.1f}" if rates.bus else ""))
    for length, read in reads.items():
        step = f"a step reads {read.weights / 1e9:.2f} GB of weights and {read.attention / 1e9:.2f} of the KV cache"
        question = f"; a question waits at least {read.cache / rates.bus:.2f} s for the bus" if rates.bus else ""
        speed = rates.tokens_per_second(read)
        print(f"estimate at {length:,} tokens: at most {speed:.0f} tokens/s, as {step}{question}")
