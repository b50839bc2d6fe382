"""The rule for every load: each parameter is filled from the files, and each of their tensors is used or harmless."""

import contextlib
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from transformers import AutoConfig
from transformers.utils import ADAPTER_CONFIG_NAME

from sparse_kv.core.options import layer_count
from sparse_kv.models import checkpoints
from sparse_kv.models.quantization import INSTEAD, Quantization, optional_file

logger = logging.getLogger("sparse_kv")

LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")
# Vision and audio towers, which text never passes through.
TOWERS = re.compile(r"(^|\.)(visual|(vision|audio)_\w+|embed_(vision|audio)|(multi_modal|mm)_projector)\.")
# Tensors that a model's logits do not need. transformers has left out those that the model's own class names.
HARMLESS = re.compile(
    "|".join(
        [
            TOWERS.pattern,
            r"(^|\.)(mtp\w*|v_head)\.",  # heads for drafts, and for training
            r"\.(inv_freq|cos_cached|sin_cached)$",  # rotary tables, which the model computes
            r"\.(masked_bias|causal_mask|(attn|attention)\.bias)$",  # masks, likewise
            # Scales for rounding activations and the KV cache, which serve no purpose where that is not done.
            r"[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$",
        ]
    )
)


def check_complete(name: str, config: Any, quantization: Quantization | None, report: Mapping[str, Any]) -> None:
    """Refuses a model, unless transformers' report of its load shows that it is the checkpoint's."""
    missing = [key for key in report["missing_keys"] if not TOWERS.search(key)]
    unused = _harmful(name, config, report["unexpected_keys"])
    misfits = [f"{key} as {list(found)} in place of {list(own)}" for key, found, own in report["mismatched_keys"]]
    if missing or unused or misfits:
        raise refusal(name, quantization, missing, unused, misfits)
    if report["missing_keys"]:
        logger.warning("%s lacks %s, so it can read only text.", name, _some(report["missing_keys"]))


def check_adapter(name: str, model: Any) -> None:
    """Refuses a model that was loaded without the PEFT adapter that lies beside its weights."""
    if not getattr(model, "peft_config", None) and optional_file(name, ADAPTER_CONFIG_NAME):
        raise ValueError(
            f"{name} has a PEFT adapter, which needs the peft package and weights that are not quantized; merge it "
            f"into the weights, or if that has been done, remove {ADAPTER_CONFIG_NAME}"
        )


def refusal(
    name: str,
    quantization: Quantization | None,
    missing: Collection[str] = (),
    unused: Collection[str] = (),
    misfits: Collection[str] = (),
) -> ValueError:
    """Returns the error for a checkpoint that does not fit its model, with the first tensor of each kind of fault."""
    missing = checkpoints.absent_experts(checkpoints.tensors(name)) or missing
    cause = faults(missing, unused, misfits) or "its tensors cannot be joined into the model's weights"
    if quantization is not None:
        return ValueError(f"{name} is quantized with {quantization}, and cannot be loaded: {cause}; {INSTEAD}")
    if any("scale" in key for key in unused):
        return ValueError(f"{name} is quantized in a format that its config does not name: {cause}; {INSTEAD}")
    return ValueError(f"{name} does not match its config: {cause}; download it again, or mend its config.json")


def faults(missing: Collection[str], unused: Collection[str], misfits: Collection[str]) -> str:
    """Names the first tensor of each kind of fault, in words. It is empty if there is none."""
    kinds = {"it lacks {}": missing, "it has {}": misfits, "it has {}, which the model would ignore": unused}
    return "; ".join(words.format(_some(keys)) for words, keys in kinds.items() if keys)


def _harmful(name: str, config: Any, unused: Collection[str]) -> list[str]:
    """Leaves out the harmless tensors, spare layers, and the biases of 0 that GPTQ gives every layer."""
    keys = [key for key in unused if not HARMLESS.search(key)]
    spare = _spare_layers(name, config) if keys else ()
    keys = [key for key in keys if not ((layer := LAYER.search(key)) and int(layer[1]) in spare)]
    if not any(key.endswith(".bias") for key in keys):
        return keys
    # transformers has renamed the keys, but seldom their ends.
    biases = [(_end(key), bool(x[...].any())) for key, x in checkpoints.tensors(name).items() if key.endswith(".bias")]
    zeros = {end for end, _ in biases} - {end for end, any_value in biases if any_value}
    return [key for key in keys if _end(key) not in zeros]


def _spare_layers(name: str, config: Any) -> range:
    """Returns the layers past the model's last that are meant to be: a draft head, and any that `hf_config` cut off."""
    text = stored = config.get_text_config(decoder=True)
    with contextlib.suppress(OSError, ValueError):
        stored = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config(decoder=True)
    drafts = getattr(stored, "num_nextn_predict_layers", 0) or 0
    return range(layer_count(text) or 0, (layer_count(stored) or 0) + drafts)


def _end(key: str) -> str:
    return ".".join([*re.findall(r"(?<=\.)\d+(?=\.)", key), *key.split(".")[-2:]])


def _some(keys: Collection[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1:,} more" if len(keys) > 1 else "")
