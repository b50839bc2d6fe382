"""Loading a transformers model, and calling it on a packed batch with the engine's attention."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from transformers.distributed import DistributedConfig

from sparse_kv.core.options import Shape
from sparse_kv.engine.config import Config
from sparse_kv.engine.short_conv import ConvStates
from sparse_kv.hf.attention import REFUSED_ARGUMENTS, Mask
from sparse_kv.hf.support import LAYER_TYPES, Traits, refusal
from sparse_kv.ops.prefill import Scoring

NAME = "sparse_kv_engine"

# From a layer's index, its q, k and v as [tokens, heads, head_dim] and its scoring, to its output.
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, Scoring], torch.Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


def check_supported(config: Config) -> Traits:
    """Before any weights are read."""
    traits, text = Traits.of(config.hf_config), config.text_config
    if unknown := sorted(set(traits.kinds) - {*LAYER_TYPES, "conv"}):
        raise refusal(traits.model_type, f"the engine cannot batch its {' and '.join(unknown)} layers; use SparseCache")
    if config.tensor_parallel_size > 1 and not getattr(text, "base_model_tp_plan", None):
        raise refusal(traits.model_type, "transformers has no plan for it, so tensor_parallel_size needs to be 1")
    if config.tensor_parallel_size > 1 and config.load_format == "dummy":
        raise ValueError("load_format is 'dummy', and tensor parallelism needs weights to read")
    return traits


class Model:
    """One rank's share of the weights."""

    def __init__(self, config: Config, device: torch.device) -> None:
        traits = check_supported(config)
        self.module = _load(config, traits, device)
        self.device, self.dtype = device, self.module.dtype
        self.convolutions = ConvStates(self.module)
        # Experts are chosen, and these rotary tables picked, on the host.
        experts = any(name.endswith("experts") for name, _ in self.module.named_modules())
        self.capturable = not (experts or traits.rope_reads_positions)
        self.layers, self.shape = self._probe(config)

    def logits(
        self, attend: Attend, ids: torch.Tensor, positions: torch.Tensor, keep: torch.Tensor | int
    ) -> torch.Tensor:
        """[kept tokens, vocabulary]. A `keep` of 0 keeps all."""
        token = _attend.set(attend)
        try:
            return self.module(
                input_ids=ids[None], position_ids=positions[None], use_cache=False, logits_to_keep=keep
            ).logits[0]
        finally:
            _attend.reset(token)

    @torch.no_grad()
    def _probe(self, config: Config) -> tuple[list[int], Shape]:
        """The layers that attend, and this rank's heads, which the config does not give."""
        seen = []

        def note(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring) -> torch.Tensor:
            seen.append((layer, (k.shape[1], q.shape[1], k.shape[2], v.shape[2])))
            return torch.zeros_like(q)

        zero = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.logits(note, zero, zero, 0)
        count, name = config.text_config.num_hidden_layers, config.hf_config.model_type
        layers, sizes = [layer for layer, _ in seen], {size for _, size in seen}
        if not layers or len(layers) != len(set(layers)) or len(layers) + self.convolutions.count != count:
            raise refusal(name, "the engine needs each layer to be one attention or one short convolution")
        kv_heads, q_heads, head_dim, value_dim = sizes.pop()
        if sizes or value_dim != head_dim:
            raise refusal(name, "its heads differ in number or size")
        return layers, Shape.checked(layers=count, kv_heads=kv_heads, q_heads=q_heads, head_dim=head_dim)


def _load(config: Config, traits: Traits, device: torch.device) -> Any:
    transformers.AttentionInterface.register(NAME, _attention)
    transformers.AttentionMaskInterface.register(NAME, lambda **details: Mask(None, details.get("local_size") or 0))
    hf_config = copy.deepcopy(config.hf_config)
    if traits.rope_switch and config.max_model_len > traits.rope_switch:
        # LongRoPE picks a table per call, and keys are stored for good. So the long one serves every position.
        rope = hf_config.get_text_config(decoder=True).rope_parameters
        rope["short_factor"] = rope["long_factor"]
    auto = transformers.AutoModelForCausalLM
    if config.load_format == "dummy":
        with device:
            dtype = config.torch_dtype or hf_config.dtype or torch.float32
            return auto.from_config(hf_config, dtype=dtype, attn_implementation=NAME).eval()
    options: dict[str, Any] = {"config": hf_config, "dtype": config.torch_dtype or "auto", "attn_implementation": NAME}
    if config.tensor_parallel_size == 1:
        return auto.from_pretrained(
            config.model, device_map={"": device} if device.type == "cuda" else None, **options
        ).eval()
    with _as_accelerator(device):
        plan = DistributedConfig(tp_size=config.tensor_parallel_size)
        return auto.from_pretrained(config.model, distributed_config=plan, **options).eval()


@contextlib.contextmanager
def _as_accelerator(device: torch.device) -> Iterator[None]:
    """transformers shards onto the kind of device that torch was built for, and has no argument for the CPU."""
    original = torch._C._get_accelerator
    torch._C._get_accelerator = lambda check=False: torch.device(device.type)  # type: ignore[assignment]
    try:
        yield
    finally:
        torch._C._get_accelerator = original


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    for name, reason in REFUSED_ARGUMENTS.items():
        if isinstance(given := options.get(name), torch.Tensor) or given:
            raise refusal(module.config.model_type, reason)
    if (attend := _attend.get(None)) is None:
        raise RuntimeError("this model belongs to an LLM, and runs only in its step and generate")
    sliding = attention_mask.sliding if isinstance(attention_mask, Mask) else options.get("sliding_window") or 0
    scoring = Scoring(options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap") or 0.0, sliding)
    q, k, v = (x[0].transpose(0, 1).to(query.dtype) for x in (query, key, value))
    return attend(module.layer_idx, q, k, v, scoring)[None], None
