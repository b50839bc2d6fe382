"""Loading a transformers model with our attention, and finding out how it attends."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.distributed import DistributedConfig

from sparse_kv.core import memory
from sparse_kv.core.native import cpu
from sparse_kv.core.options import FORMAT_OF
from sparse_kv.models import checkpoints
from sparse_kv.models.embeddings import move_tables_to_host
from sparse_kv.models.hook import NAME
from sparse_kv.models.linear_attention import choose_kernels
from sparse_kv.models.packing import Packer, choose_experts
from sparse_kv.models.spec import refusal

logger = logging.getLogger("sparse_kv")

BYTES: dict[str | None, float] = {"int8": 34 / 32, "int4": 18 / 32}  # of a quantized weight


def auto_class(config: Any) -> Any:
    """Returns the class that loads a config's model. A multimodal one with no class for its text loads whole."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    ):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise refusal(config.model_type, "transformers has no class that generates text with it")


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
    config, auto = copy.deepcopy(config), auto_class(config)
    if long_rope:
        rope = config.get_text_config(decoder=True).rope_parameters
        rope["short_factor"] = rope["long_factor"]
    if ranks > 1:
        if checkpoints.settings_of(config) is not None:
            raise ValueError(f"tensor_parallel_size is {ranks}, and a 4-bit checkpoint such as {name} needs 1")
        dtype = torch.float32 if device.type == "cpu" and dtype == "auto" else dtype
        with _as_accelerator(device):
            parallel = DistributedConfig(tp_size=ranks)
            model = auto.from_pretrained(
                name, config=config, dtype=dtype or "auto", attn_implementation=NAME, distributed_config=parallel
            ).eval()
    else:
        try:
            model = _load_whole(name, config, device, dtype, quantization, dummy)
        except torch.OutOfMemoryError:
            raise memory.GpuMemoryError(f"{name} does not fit the GPU; {_remedy(config, quantization)}") from None
        if device.type == "cuda":
            with torch.cuda.device(device):
                move_tables_to_host(model)
                torch.cuda.empty_cache()
    choose_kernels(model)
    return model


def _load_whole(
    name: str, config: Any, device: torch.device, dtype: torch.dtype | str | None, quantization: str | None, dummy: bool
) -> Any:
    settings = checkpoints.settings_of(config)
    # gpt-oss's config names no dtype.
    stored = config.dtype if config.dtype in FORMAT_OF else torch.float32 if settings is None else torch.bfloat16
    widens = device.type == "cpu" and (dtype == "auto" or (dtype is None and quantization is not None))
    dtype = torch.float32 if widens else dtype if isinstance(dtype, torch.dtype) else None
    packs = quantization is not None or (widens and stored.itemsize == 2)
    if getattr(config, "quantization_config", None) is not None:
        if quantization is not None:
            raise ValueError(f"quantization is {quantization!r}, and {name} is quantized already; leave it out")
        if settings is None or dummy:
            return _load(name, config, device, dtype, dummy)
        config = copy.deepcopy(config)
        del config.quantization_config
        dtype = dtype or stored
        weights = checkpoints.state_dict(name, settings, dtype, device)
    else:
        weights = None
        if device.type == "cpu":
            _check_host_room(
                name, config, BYTES.get(quantization, (stored if packs else dtype or stored).itemsize), quantization
            )
    if not packs:
        choose_experts(model := _load(name, config, device, dtype, dummy, weights))
    else:
        packer = Packer(stored, dtype or stored, device, quantization)
        with packer.loading(any(getattr(x, "tie_word_embeddings", False) for x in (config, config.get_text_config()))):
            model = _load(name, config, device if dummy else torch.device("cpu"), dtype or stored, dummy, weights)
        packer.finish(model)
    return model


def _check_host_room(name: str, config: Any, bytes_each: float, quantization: str | None) -> None:
    """Refuses weights that exceed the free memory, since the system would kill the process instead."""
    with torch.device("meta"):
        size = bytes_each * auto_class(config).from_config(copy.deepcopy(config)).num_parameters()
    if size > (free := cpu.available_memory()):
        raise MemoryError(
            f"{name} needs {size / 1e9:.1f} GB for its weights, and {free / 1e9:.1f} GB are free; "
            f"{_remedy(config, quantization)}"
        )


def _remedy(config: Any, quantization: str | None) -> str:
    if quantization == "int4" or getattr(config, "quantization_config", None) is not None:
        return "choose a smaller model"
    return f"try --quantize {'int4' if quantization else 'int8 or int4'} (quantization= in LLM)"


def _load(
    name: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype | None,
    dummy: bool,
    weights: dict[str, Any] | None = None,
) -> Any:
    auto = auto_class(config)
    if dummy:
        with device:
            return auto.from_config(
                config, dtype=dtype or config.dtype or torch.float32, attn_implementation=NAME
            ).eval()
    how: dict[str, Any] = {"dtype": dtype or "auto", "device_map": {"": device} if device.type == "cuda" else None}
    how |= {"attn_implementation": NAME, "output_loading_info": True}
    if weights is None:
        model, report = auto.from_pretrained(name, config=config, **how)
    else:  # only a model's own class takes them, and a multimodal checkpoint's text model has its own config
        with torch.device("meta"):
            empty = auto.from_config(copy.deepcopy(config))
        own = config if isinstance(config, type(empty.config)) else config.get_text_config()
        model, report = type(empty).from_pretrained(None, config=own, state_dict=weights, **how)
        with contextlib.suppress(OSError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    if missing := sorted(report["missing_keys"]):  # the commands hide transformers' own warnings
        logger.warning("%s lacks %d weights, such as %s, so those are random.", name, len(missing), missing[0])
    return model.eval()


@contextlib.contextmanager
def _as_accelerator(device: torch.device) -> Iterator[None]:
    """Makes transformers shard onto this kind of device. It has no argument for the CPU."""
    original = torch._C._get_accelerator
    torch._C._get_accelerator = lambda check=False: torch.device(device.type)  # type: ignore[assignment]
    try:
        yield
    finally:
        torch._C._get_accelerator = original
