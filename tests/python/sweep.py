"""Every causal language model of the installed transformers, tiny and random, beside its unmodified self.

`python tests/python/sweep.py` prints the table of docs/models.md.
"""

import copy
import inspect
import tempfile
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sparse_kv import LLM, SamplingParams, SparseCache, prepare
from sparse_kv.models.forward import cache_keyword
from sparse_kv.models.spec import ModelSpec

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
EQUAL, UNBUILT = "equal", "not built"
LAYERS, VOCABULARY, PROMPT, STEPS, MAX_PARAMETERS = 4, 128, 40, 3, 3e7
SIZES = {
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim lru_width input_embedding_size "
    "output_embedding_size attention_hidden_size embedding_dim",
    48: "intermediate_size ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim d_ff ffn_hidden_size "
    "prefix_dense_intermediate_size intermediate_size_mlp dense_intermediate_size shared_intermediate_size "
    "mlp_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size",
    16: "head_dim kv_channels sliding_window linear_key_head_dim linear_value_head_dim global_head_dim swa_head_dim "
    "v_head_dim mamba_head_dim mamba_d_head mamba_d_state ssm_state_size mamba_chunk_size hidden_size_per_layer_input "
    "floor_scale",
    8: "rotary_dim mamba_n_heads mamba_num_heads",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
SIZE_OF |= dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"], LAYERS)
SIZE_OF |= {"encoder_layers": LAYERS, "vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# What the defaults lack, or what does not follow from the sizes.
CHANGES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 0, "n_output_layers": 2, "n_recurrent_loops": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "xmod": {"default_language": "en_XX"},
}


def shrunk(config, changes):
    """The arguments of a config's class, with small sizes. Lists by layer keep one layer of each kind."""
    layers, fields = getattr(config, "num_hidden_layers", None), {}
    for name, value in config.to_dict().items():
        if name not in inspect.signature(type(config).__init__).parameters:
            continue
        if isinstance(own := vars(config).get(name), transformers.PreTrainedConfig):
            fields[name] = shrunk(own, {}) | {"model_type": own.model_type}
        elif name in SIZE_OF and (
            (isinstance(value, int) and value > 0) or name in ("head_dim", "num_key_value_heads")
        ):
            fields[name] = SIZE_OF[name]
        elif name in TOKENS and value is not None:
            fields[name] = TOKENS[name]
        elif isinstance(value, list) and len(value) == layers:
            kinds = list(dict.fromkeys(value)) if all(isinstance(x, str | int) for x in value) else value
            fields[name] = [SIZE_OF.get(name, x) for x in (kinds * LAYERS)[:LAYERS]]
        elif name in ("initializer_range", "init_std"):
            fields[name] = 0.1
    nested = {name: fields.get(name, {}) | changes[name] for name in changes.keys() & config.sub_configs}
    return fields | changes | nested


def tiny_model(model_type, **changes):
    """The stock model, or None if no tiny one can be made that runs."""
    torch.manual_seed(0)
    try:
        default = transformers.AutoConfig.for_model(model_type)
        config = type(default)(**shrunk(default, CHANGES.get(model_type, {}) | changes))
        with torch.device("meta"):
            count = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
        if count > MAX_PARAMETERS:
            raise MemoryError(f"it has {count:,} parameters")
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        model(torch.arange(3, VOCABULARY)[None], use_cache=False)
    except Exception:
        return None
    return model


def through_cache(model, ids):
    """Log-probabilities after a prompt in two chunks, and after single tokens."""
    cache = {cache_keyword(): SparseCache(model.config, None, "FP32", block_size=32)}
    sizes, parts = [25, PROMPT - 25] + [1] * STEPS, []
    for part, positions in zip(ids.split(sizes, 1), torch.arange(ids.shape[1])[None].split(sizes, 1), strict=True):
        given = {"position_ids": positions} if model.config.model_type == "bamba" else {}  # or it starts from 0 again
        parts.append(model(part, use_cache=True, **cache, **given).logits[0, -1])
    return torch.stack(parts[1:]).log_softmax(-1)


def plainly(folder, stock, ids):
    return through_cache(type(stock).from_pretrained(folder, attn_implementation="sparse_kv"), ids)


def prepared(folder, stock, ids):
    return through_cache(prepare(copy.deepcopy(stock)), ids)


def in_engine(folder, stock, ids):
    """The same for a prompt that is read in chunks, and decoded beside another."""
    params = SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True, logprobs=VOCABULARY)
    with LLM(folder, device="cpu", max_model_len=64, max_num_batched_tokens=30, max_num_seqs=2) as llm:
        _, output = llm.generate([[5] * 7, ids[0, :PROMPT].tolist()], params, use_tqdm=False)
    return torch.tensor([[step[token] for token in range(VOCABULARY)] for step in output["logprobs"]])


FRONT_ENDS = {"SparseCache": plainly, "prepare": prepared, "LLM": in_engine}


def reason_of(error, *model_types):
    """The reason of a refusal that names the model. Any other error is raised again."""
    for name in model_types:
        if reason := str(error).partition(f"model type '{name}'")[2]:
            return reason.lstrip(": ")
    raise error


@torch.no_grad()
def outcomes(model_type, **changes):
    """For each front end: EQUAL, UNBUILT, or the reason for refusing. A wrong result fails an assertion."""
    if (stock := tiny_model(model_type, **changes)) is None:
        try:
            ModelSpec.of(transformers.AutoConfig.for_model(model_type))
        except Exception as error:
            if "model type" in str(error):
                return dict.fromkeys(FRONT_ENDS, reason_of(error, model_type))
        return dict.fromkeys(FRONT_ENDS, UNBUILT)
    try:
        ModelSpec.of(stock.config)  # which every front end asks first
    except ValueError as error:
        return dict.fromkeys(FRONT_ENDS, reason_of(error, model_type, stock.config.model_type))
    ids, expected, results = torch.randint(3, VOCABULARY, (1, PROMPT)), [], {}
    for _ in range(STEPS + 1):
        expected.append(stock(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, -1].log_softmax(-1))
        ids = torch.cat([ids, expected[-1].argmax()[None, None]], 1)
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        for name, run in FRONT_ENDS.items():
            try:
                got = run(folder, stock, ids[:, :-1])
            except (ValueError, RuntimeError) as error:
                results[name] = reason_of(error, model_type, stock.config.model_type)
            else:
                torch.testing.assert_close(got, torch.stack(expected), atol=5e-4, rtol=0)
                results[name] = EQUAL
    return results


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    groups = defaultdict(list)
    for each in MODEL_TYPES:
        groups[outcomes(each)["LLM"]].append(each)
    for outcome, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        print(f"| {outcome} | {', '.join(names)} |")
