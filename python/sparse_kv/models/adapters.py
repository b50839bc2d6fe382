"""Telling a PEFT adapter, such as a LoRA, from a model."""

import json
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from sparse_kv.models.quantization import optional_file


def refuse_bare_adapter(name: str) -> None:
    """Refuses a folder or a repository that has an adapter and no model, and says how to merge the two."""
    try:
        if not (path := optional_file(name, ADAPTER_CONFIG_NAME)) or optional_file(name, CONFIG_NAME):
            return
        base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path") or "its base model"
    except (OSError, ValueError):  # the caller has the error for what is neither
        return
    raise ValueError(
        f"{name} is a LoRA or other PEFT adapter for {base}, and not a whole model; merge it with "
        f"peft.AutoPeftModelForCausalLM.from_pretrained({name!r}).merge_and_unload().save_pretrained('merged'), "
        "save the tokenizer in that folder too, and give the folder as the model"
    )
