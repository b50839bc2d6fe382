"""The private names of torch, transformers and gguf that models/ and hf/ use. A failure says which one has moved."""

import inspect
import pkgutil

import pytest
import torch
from transformers import LlamaConfig
from transformers.cache_utils import LinearAttentionLayer

from sparse_kv.hf.caller import OFFSETS
from sparse_kv.models.fusion import ROTARY
from sparse_kv.models.linear_attention import RULES
from sparse_kv.models.loader import CONVERSION_FAILED

LLAMA, QWEN = "transformers.models.llama.modeling_llama", "transformers.models.qwen3_5.modeling_qwen3_5"
STATE = "conv_states recurrent_states conv_kernel_size has_previous_state is_recurrent_states_initialized record_past"
# Each holder, or its path, and the attributes that it must have.
ATTRIBUTES = [
    ("gguf:GGUFReader", "_build_tensors _get _get_field_parts"),
    ("torch", "_foreach_copy_ _foreach_mul _foreach_zero_"),
    ("torch._C", "_get_accelerator"),
    ("torch._C._nn", "_parse_to"),
    ("torch.utils._pytree", "tree_leaves"),
    ("torch.utils._python_dispatch", "TorchDispatchMode"),
    ("torch.nn.modules.module", "_global_forward_hooks _global_forward_pre_hooks"),
    ("torch.distributed.tensor:DTensor", "_local_tensor"),
    (torch.nn.Module(), "_forward_hooks _forward_pre_hooks _modules _parameters _buffers"),
    (torch.zeros(1), "_version"),
    (torch.ops.aten.add_.Tensor, "_schema"),
    (torch.ops.aten.add_.Tensor._schema, "is_mutable"),
    (LlamaConfig(), "_attn_implementation"),
    (LinearAttentionLayer(1), f"{STATE} number_of_states"),
    ("transformers:PreTrainedModel", "get_correct_attn_implementation"),
    ("transformers:GenerationMixin", "_assisted_decoding"),
    (LLAMA, "ALL_ATTENTION_FUNCTIONS"),
]
# Code of transformers, and the words that it must go on using. We would miss these without any error.
USES = [
    ("transformers.core_model_loading", "_is_hf_initialized"),
    ("transformers.utils.hub:cached_files", "_raise_exceptions_for_missing_entries"),
    ("transformers.utils.hub:cached_files", "_raise_exceptions_for_connection_errors"),
    ("transformers.utils.loading_report", CONVERSION_FAILED),
    ("transformers.distributed.utils", "torch._C._get_accelerator()"),
    ("transformers:GenerationMixin._assisted_decoding", "activate_past_recording("),
    (f"{LLAMA}:LlamaAttention.forward", f"{ROTARY}("),
    (f"{QWEN}:Qwen3_5Model", f"self.{OFFSETS} ="),
    *((f"{QWEN}:Qwen3_5GatedDeltaNet.forward", f"{rule}(") for rule in RULES),
]


@pytest.mark.parametrize(("holder", "name"), [(holder, name) for holder, names in ATTRIBUTES for name in names.split()])
def test_a_private_attribute_is_where_it_was(holder, name):
    assert hasattr(pkgutil.resolve_name(holder) if isinstance(holder, str) else holder, name)


@pytest.mark.parametrize(("code", "words"), USES)
def test_transformers_still_uses_a_name(code, words):
    assert words in inspect.getsource(pkgutil.resolve_name(code))
