"""Loading a transformers model with our attention, and finding out how it attends."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers.distributed import DistributedConfig

from sparse_kv.core.options import FORMAT_OF
from sparse_kv.models.forward import cache_keyword
from sparse_kv.models.hook import NAME, AttentionCall
from sparse_kv.models.packing import Packer
from sparse_kv.models.recurrent import StateBuffers
from sparse_kv.models.runner import StepCache
from sparse_kv.models.spec import ModelSpec, refusal
from sparse_kv.ops.prefill import AttentionParams

logger = logging.getLogger("sparse_kv")


def load_model(
    name: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype | str | None,
    *,
    quantization: str | None = None,
    long_rope: bool = False,
    dummy: bool = False,
    ranks: int = 1,
) -> Any:
    """Loads a folder's or the hub's weights, or with `dummy` random ones. A `dtype` of None is the model's own.

    So is "auto" on a GPU. Most CPUs multiply in 16 bits many times slower than in 32, so there it is float32, with the
    matrices kept as the checkpoint has them. With `long_rope`, LongRoPE's long table serves every position.
    """
    config, auto = copy.deepcopy(config), transformers.AutoModelForCausalLM
    if long_rope:
        rope = config.get_text_config(decoder=True).rope_parameters
        rope["short_factor"] = rope["long_factor"]
    stored = config.dtype if config.dtype in FORMAT_OF else torch.float32
    widens = device.type == "cpu" and (dtype == "auto" or (dtype is None and quantization is not None))
    dtype = torch.float32 if widens else dtype if isinstance(dtype, torch.dtype) else None
    if getattr(config, "quantization_config", None) is not None:
        if quantization is not None:
            raise ValueError(f"quantization is {quantization!r}, and {name} is quantized already; leave it out")
    elif quantization is not None or (widens and stored.itemsize == 2 and ranks == 1):
        packer = Packer(stored, dtype or stored, device, quantization)
        with packer.loading():
            model = _load(name, config, device if dummy else torch.device("cpu"), dtype or stored, dummy)
        packer.finish(model)
        return model
    if ranks == 1:
        return _load(name, config, device, dtype, dummy)
    with _as_accelerator(device):
        parallel = DistributedConfig(tp_size=ranks)
        return auto.from_pretrained(
            name, config=config, dtype=dtype or "auto", attn_implementation=NAME, distributed_config=parallel
        ).eval()


def _load(name: str, config: Any, device: torch.device, dtype: torch.dtype | None, dummy: bool) -> Any:
    auto = transformers.AutoModelForCausalLM
    if dummy:
        with device:
            return auto.from_config(
                config, dtype=dtype or config.dtype or torch.float32, attn_implementation=NAME
            ).eval()
    place = {"": device} if device.type == "cuda" else None
    model, report = auto.from_pretrained(
        name, config=config, dtype=dtype or "auto", attn_implementation=NAME, device_map=place, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # the commands hide transformers' own warnings
        logger.warning("%s lacks %d weights, such as %s, so those are random.", name, len(missing), missing[0])
    return model.eval()


class Probe(NamedTuple):
    """What one token through a model shows, and its config does not."""

    spec: ModelSpec  # with this rank's heads
    params: dict[int, AttentionParams]  # by the cache's layer
    state_bytes: int  # of one sequence's recurrent state
    vocab_size: int
    state_dtypes: dict[str, torch.dtype]  # of its parts


@torch.no_grad()
def run_trial(model: Any, spec: ModelSpec, tokens: int = 2) -> tuple[list[AttentionCall], StateBuffers, torch.Tensor]:
    """Runs tokens through a model without a cache. Returns its attention calls, recurrent state and logits."""
    calls: list[AttentionCall] = []

    def attend(call: AttentionCall) -> torch.Tensor:
        calls.append(call)
        return call.q.new_zeros(call.q.shape)

    buffers, table = StateBuffers(spec), model.get_input_embeddings()
    embedded = torch.zeros(1, tokens, table.embedding_dim, dtype=model.dtype, device=model.device)
    cache = {cache_keyword(): StepCache(spec, attend, buffers)}
    positions = torch.arange(tokens, device=model.device)[None]
    return calls, buffers, model(inputs_embeds=embedded, position_ids=positions, use_cache=True, **cache).logits


def probe(model: Any, spec: ModelSpec) -> Probe:
    """Runs a token through a model, and refuses it unless each layer is one attention, one recurrence or neither."""
    calls, buffers, logits = run_trial(model, spec, 1)
    if [call.layer for call in calls] != list(range(len(spec.attention_layers))):
        raise refusal(spec.model_type, "its layers do not each attend once through transformers' attention interface")
    if not all(layer.tensors() for layer in buffers.layers.values()):
        raise refusal(spec.model_type, "it keeps its recurrent state outside the cache")
    if any(call.v.shape != call.k.shape for call in calls):
        raise refusal(spec.model_type, "its keys and values differ in size")
    heads = [(call.k.shape[2], *call.q.shape[2:]) for call in calls]
    state = buffers.read(1)[0]
    state_bytes, dtypes = sum(x.nbytes for x in state.values()), {name: x.dtype for name, x in state.items()}
    params = {call.layer: call.params for call in calls}
    return Probe(spec.with_heads(heads), params, state_bytes, logits.shape[-1], dtypes)  # type: ignore[arg-type]


@contextlib.contextmanager
def _as_accelerator(device: torch.device) -> Iterator[None]:
    """Makes transformers shard onto this kind of device. It has no argument for the CPU."""
    original = torch._C._get_accelerator
    torch._C._get_accelerator = lambda check=False: torch.device(device.type)  # type: ignore[assignment]
    try:
        yield
    finally:
        torch._C._get_accelerator = original
