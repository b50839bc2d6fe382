"""sparse-kv info."""

from typing import Annotated, Any

from typer import Option

from sparse_kv.cli import options
from sparse_kv.cli.output import quiet_libraries
from sparse_kv.core.defaults import SPECULATIVE_TOKENS


def info(
    model_name: Annotated[str | None, Option("--model", help="Load this model, and say how many tokens fit.")] = None,
    context: options.Context = None,
    yarn_orig_ctx: options.YarnOrigCtx = None,
    kv_type: options.KvType = "Q8_0",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    device: options.Device = "auto",
) -> None:
    """Show the CPU, the memory and the GPU as sparse_kv sees them, and with --model, how many tokens fit."""
    if model_name is None and (
        context or yarn_orig_ctx or quantize or (kv_type, dtype, device) != ("Q8_0", "auto", "auto")
    ):
        raise ValueError("info's options describe a model; name one with --model")

    from sparse_kv.bench import machine
    from sparse_kv.documents.model import Model

    for name, value in (machine.describe() | machine.limits()).items():
        print(f"{name}: {value}", flush=True)
    if model_name is None:
        return
    quiet_libraries()
    flags: dict[str, Any] = {"context": context, "yarn_orig_ctx": yarn_orig_ctx, "kv_type": kv_type, "dtype": dtype}
    model = Model(model_name, device, None, quantize=quantize, speculative_tokens=SPECULATIVE_TOKENS, **flags)
    engine = model.shared_engine()
    try:
        worker = engine.executor.worker
        tokens, size = worker.capacity.max_model_len, worker.cache.store.bytes_for
        print(f"model: {model_name} on {model.device}, with a context of {model.context:,} tokens")
        print(f"tokens that fit: {tokens:,}, in {size(tokens) / 1e9:.2f} GB of host memory")
        if tokens < model.context:
            print("for more: --quantize frees the weights' memory, and --kv-type Q4_0 halves the cache")
    finally:
        engine.close()
