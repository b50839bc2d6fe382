"""Config's fields, and Context."""

import copy
import dataclasses
import inspect
import threading

import pytest
import torch

import models
from engines import assert_stock, config_engine, folder, greedy, passes, prompt, run, stock_model, worker
from sparse_kv import (
    LLM,
    Config,
    Context,
    HybridPolicy,
    SparseCache,
    SparsePolicy,
    SparsePolicyType,
    StreamingLLMPolicy,
    create_sparse_policy,
    get_context,
    reset_context,
    set_context,
)
from sparse_kv.core.native import cpu


class FirstBlock(SparsePolicy):
    def __init__(self):
        self.tables = []

    def select_blocks(self, available_blocks, ctx):
        if get_context().block_tables is not None:
            self.tables.append((available_blocks, get_context().block_tables[0].tolist()))
        return available_blocks[:1]


def through_the_cache(ids, count, **options):
    model = copy.deepcopy(stock_model())
    model.set_attn_implementation("sparse_kv")
    cache = SparseCache(model.config, **{"kv_type": "FP32", "block_size": 256} | options)
    return models.generate(model, torch.tensor([ids]), cache, count)[0, len(ids) :].tolist()


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"sparse_policy": "sketch", "budget": 100}, {"budget": 100}),
        ({"budget": 64}, {"budget": 64}),
        ({"kv_type": "Q4_0"}, {"kv_type": "Q4_0", "budget": None}),
        ({"v_type": "Q4_0"}, {"v_type": "Q4_0", "budget": None}),
        ({"policy": FirstBlock()}, {"policy": FirstBlock()}),
        ({"policy": StreamingLLMPolicy()}, {"policy": StreamingLLMPolicy()}),
        ({"policy": FirstBlock(), "kvcache_block_size": 512}, {"policy": FirstBlock(), "block_size": 512}),
        (
            {"sparse_policy": SparsePolicyType.QUEST, "sparse_topk_blocks": 1},
            {"policy": create_sparse_policy("QUEST", topk_blocks=1)},
        ),
    ],
)
def test_selection_and_formats_equal_the_same_in_sparse_cache(fields, options, dense):
    assert run(config_engine(**fields), [prompt(1400)])[0] == through_the_cache(prompt(1400), 8, **options) != dense


@pytest.fixture(scope="module")
def dense():
    answers = run(config_engine(), [prompt(1400)])
    assert_stock("llama", [prompt(1400)], answers)
    return answers[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"sparse_policy": "QUEST", "sparse_topk_blocks": 1, "sparse_threshold_blocks": 6},
        {"sparse_policy": "SKETCH", "budget": None},
    ],
)
def test_a_threshold_or_no_budget_keeps_attention_dense(fields, dense):
    assert run(config_engine(**fields), [prompt(1400)]) == [dense]


def test_the_sketch_takes_the_default_budget():
    llm = config_engine(sparse_policy=SparsePolicyType.SKETCH)
    assert run(llm, [prompt(1400)])[0] == through_the_cache(prompt(1400), 8)
    assert worker(llm).sequences[0].usage().latest == cpu.default_budget(1, 1407) < 1400


MINFERENCE = {"adaptive_budget": None, "vertical_size": 9, "slash_size": 7, "num_sink_tokens": 2, "num_recent_diags": 3}
XATTN = {"stride": 4, "threshold": 0.3, "chunk_size": 256, "norm": 2.0} | {
    "use_triton": False,
    "use_bsa": False,
    "keep_sink": True,
    "keep_recent": True,
}


@pytest.mark.parametrize(
    ("kind", "arguments", "budget"),
    [
        ("MINFERENCE", MINFERENCE, None),
        ("XATTN", XATTN, None),
        ("XATTN", XATTN, 64),
        ("SKETCH_PREFILL", {"samples": 2}, 64),
    ],
)
def test_sparse_prefill_takes_its_fields(kind, arguments, budget, dense, monkeypatch):
    policy = create_sparse_policy(kind, **arguments)
    monkeypatch.setattr(type(policy), "_min_lengths", {"cpu": 0})
    fields = {f"{kind.lower()}_{name}": value for name, value in arguments.items()}
    llm = config_engine(sparse_policy=kind, budget=budget, **fields)
    used = worker(llm).cache.options.policy._for_phase(is_prefill=True)
    assert {name: getattr(used, name) for name in arguments} == arguments
    want = through_the_cache(prompt(1400), 8, policy=HybridPolicy(policy, None), budget=budget)
    assert run(llm, [prompt(1400)])[0] == want != dense


def test_a_policys_block_ids_are_those_of_the_context(device):
    llm = config_engine(policy=(policy := FirstBlock()), max_num_batched_tokens=300, device=device)
    for seed in range(2):
        run(llm, [prompt(600, seed)], 2)
    assert policy.tables[-1][0] == [3, 4] and all(table[: len(offered)] == offered for offered, table in policy.tables)


@pytest.mark.parametrize(
    ("name", "dtype", "stored"),
    [(None, torch.float32, "FP32"), ("bf16", torch.bfloat16, "BF16"), ("float16", torch.float16, "FP16")],
)
def test_dtype_sets_the_model_and_the_cache(name, dtype, stored, device):
    llm = config_engine(dtype=name, device=device)
    assert (llm.model.dtype, worker(llm).cache.options.kv_type) == (dtype, stored)
    assert run(llm, [prompt(5)], 3)[0][0] == run(config_engine(), [prompt(5)], 1)[0][0]
    assert torch.get_default_dtype() == torch.float32


def test_what_is_left_out_is_filled_from_the_model():
    hf_config = copy.deepcopy(stock_model().config)
    hf_config.max_position_embeddings, hf_config.num_hidden_layers, hf_config.eos_token_id = 512, 1, [7, 8]
    assert Config(folder(), max_model_len=10**6).max_model_len == 8192
    llm = config_engine(hf_config=hf_config, max_num_seqs=1, enable_cpu_offload=True)
    assert (llm.config.max_model_len, len(llm.model.model.layers)) == (512, 1)
    assert llm.config.num_kvcache_blocks == llm.config.num_cpu_kvcache_blocks == 8


def test_dummy_weights_need_only_a_config_whose_eos_is_used(tmp_path):
    hf_config = copy.deepcopy(stock_model().config)
    hf_config.eos_token_id = list(range(7, 256)) + list(range(7))
    hf_config.save_pretrained(tmp_path)
    llm = LLM(tmp_path, load_format="dummy", device="cpu")
    assert llm.config.eos == 7 and len(run(llm, [prompt(5)])[0]) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"max_num_batched_tokens": 0},
        {"max_num_seqs": 1.5},
        {"max_model_len": -1},
        {"gpu_memory_utilization": 1.1},
        {"tensor_parallel_size": 9},
        {"enforce_eager": "yes"},
        {"hf_config": {}},
        {"eos": 256},
        {"kvcache_block_size": 300},
        {"num_kvcache_blocks": 0},
        {"num_kvcache_blocks": 3, "num_cpu_kvcache_blocks": 4},
        {"num_kvcache_blocks": 3, "num_gpu_blocks": 2},
        {"dtype": "int8"},
        {"offload_policy": "random"},
        {"offload_policy": "collections.Counter"},
        {"kv_type": "Q2"},
        {"budget": 2},
        {"budget": 500, "sparse_policy": "QUEST"},
        {"policy": FirstBlock},
        {"sparse_policy": "QUEST", "policy": FirstBlock()},
        {"sparse_policy": 3},
        {"sparse_topk_blocks": -2, "sparse_policy": "QUEST"},
        {"sketch_prefill_samples": 0, "sparse_policy": "SKETCH_PREFILL"},
        {"xattn_stride": 3, "sparse_policy": "XATTN"},
        {"minference_adaptive_budget": 2, "sparse_policy": "MINFERENCE"},
        {"num_transfer_streams": 0},
        {"num_kv_buffers": 0},
        {"device": "tpu"},
        {"load_format": "gguf"},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_bad_fields_are_refused_by_name(fields):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(fields))} is"):
        config_engine(**fields)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(OSError, match="model is"):
        Config(tmp_path)


def test_hooks_see_the_facts_of_each_pass():
    llm, loaded = config_engine(max_num_batched_tokens=260, enable_cpu_offload=True), []
    llm.model.model.layers[1].register_forward_hook(lambda *_: loaded.append(get_context().prev_kv_chunks))
    with passes(llm) as seen:
        llm.generate([prompt(3), prompt(259)], [greedy(3), greedy(2)], use_tqdm=False)
    first, mixed, decodes = (
        {name: x.tolist() if torch.is_tensor(x) else x for name, x in vars(context).items()} for context in seen
    )
    assert first["slot_mapping"] == [0, 1, 2, *range(256, 513)] and not first["prev_kv_ranges"]
    assert mixed.pop("chunked_seq").token_ids == prompt(259)[-2:] and mixed.pop("offload_engine").size == 256
    assert mixed == {
        "is_prefill": True,
        "cu_seqlens_q": [0, 1, 3],
        "cu_seqlens_k": [0, 4, 263],
        "max_seqlen_q": 2,
        "max_seqlen_k": 259,
        "slot_mapping": [3, 513, 514],
        "context_lens": [4, 259],
        "block_tables": [[0, -1], [1, 2]],
        "is_chunked_prefill": True,
        "prev_kv_ranges": [(0, 257)],
        "chunk_offset": 257,
        "prev_kv_chunks": [],
        "decode_pos_in_block": 3,
        "decode_start_pos_in_block": 3,
    }
    assert not decodes["is_prefill"] and decodes["context_lens"] == [5, 260]
    assert [[tuple(k.shape) for k, _ in pieces] for pieces in loaded] == [[], [(257, 2, 32)], []]
    assert get_context() == Context()


def test_each_thread_has_a_context_set_by_position():
    names = [field.name for field in dataclasses.fields(Context) if field.name != "prev_kv_chunks"]
    assert list(inspect.signature(set_context).parameters) == names
    values, elsewhere = [[i] for i in range(len(names))], []
    set_context(*values)
    thread = threading.Thread(target=lambda: (elsewhere.append(get_context()), set_context(False)))
    thread.start()
    thread.join()
    assert [getattr(get_context(), name) for name in names] == values and elsewhere == [Context()]
    reset_context()
    assert get_context() == Context()
