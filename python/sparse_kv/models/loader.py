"""Loading a transformers model with our attention, and finding out how it attends."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.distributed import DistributedConfig

from sparse_kv.core.options import FORMAT_OF
from sparse_kv.models.hook import NAME
from sparse_kv.models.packing import Packer
from sparse_kv.models.spec import refusal

logger = logging.getLogger("sparse_kv")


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
    auto = auto_class(config)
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


@contextlib.contextmanager
def _as_accelerator(device: torch.device) -> Iterator[None]:
    """Makes transformers shard onto this kind of device. It has no argument for the CPU."""
    original = torch._C._get_accelerator
    torch._C._get_accelerator = lambda check=False: torch.device(device.type)  # type: ignore[assignment]
    try:
        yield
    finally:
        torch._C._get_accelerator = original
