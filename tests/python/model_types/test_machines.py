"""Ordinary machines: GPUs that cannot be used, capped pinning, a display's watchdog, and too little memory."""

import sys
import time
import types
import weakref

import pytest
import torch

from commands import run_command
from engines import assert_stock, build, config_engine, folder, prompt, run, worker
from models import logits, tokens, twins
from operator_rig import feed, operator, qkv
from sparse_kv import LLM, SparseCache
from sparse_kv.bench import machine
from sparse_kv.core import checks, devices, memory, native
from sparse_kv.engine.memory_profile import profile_memory
from sparse_kv.gpu import decoder, transfer
from sparse_kv.models import embeddings, loader

WORKING = {"built": True, "capability": (8, 6), "driver": (13, 0), "kernels": "", "found": True}


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"built": False}, "nvcc on the PATH"),
        ({"capability": (7, 5)}, "T4 has compute capability 7.5"),
        ({"driver": (12, 4)}, "supports CUDA 12.4, and sparse_kv was built for CUDA 13; update the driver"),
        ({"driver": (12, 4), "found": False}, "supports CUDA 12.4, and torch was built for CUDA 13; update the driver"),
        ({"kernels": "no kernel image"}, "reinstall it with CUDAARCHS=86"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named_and_auto_takes_the_cpu(facts, cause, monkeypatch, caplog):
    facts = WORKING | facts
    answers = {"is_available": facts["found"], "get_device_capability": facts["capability"], "get_device_name": "T4"}
    for name, value in (answers | {"device_count": 1, "current_device": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    module = types.SimpleNamespace(runtime_version=lambda: 13000)
    monkeypatch.setattr(native, "cuda", (lambda: module) if facts["built"] else native.cuda.__wrapped__)
    monkeypatch.setitem(sys.modules, "sparse_kv._cuda", None)
    monkeypatch.setattr(devices, "driver_version", lambda: facts["driver"])
    monkeypatch.setattr(devices, "_kernel_problem", lambda _: facts["kernels"])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert devices.choose_device(None) == checks.CPU and caplog.text.count(cause) == 1
    with pytest.raises(RuntimeError, match=cause):
        devices.choose_device("cuda")
    assert (cause if facts["built"] else "no nvcc") in machine.cuda_state()


def test_info_says_how_many_tokens_fit(device, monkeypatch, capsys):
    arguments = ["info", "--model", folder(), "--device", device.type]
    code, out, _ = run_command(monkeypatch, capsys, *arguments)
    assert code == 0 and "tokens that fit: 8,192," in out and "driver: " in out and "for more" not in out
    assert "estimate at 1,024 tokens: at most " in out and ("for the bus" in out) == (device.type == "cuda")
    assert "steps: " in out and (device.type == "cpu" or ("no watchdog" in out and "GPU memory, GiB: " in out))
    monkeypatch.setattr(memory.cpu, "available_memory", lambda: 2_500_000)
    out = run_command(monkeypatch, capsys, *arguments)[1]
    assert 4000 < int(out.partition("tokens that fit: ")[2].partition(", in")[0].replace(",", "")) < 8192
    assert "--kv-type Q4_0" in out
    assert "name one with --model" in run_command(monkeypatch, capsys, "info", "--quantize", "int4")[2]


def test_a_model_that_is_too_large_is_told_the_flag(device, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(memory.cpu, "available_memory", lambda: 1000)
    monkeypatch.setattr(loader, "_load", run_out)
    for quantization, remedy in [(None, "--quantize int8 or int4"), ("int8", "--quantize int4"), ("int4", "smaller")]:
        with pytest.raises(MemoryError, match=remedy):
            config_engine(device=device, quantization=quantization)


@pytest.mark.gpu
def test_a_cap_on_all_pinned_memory_leaves_room_for_decoding(monkeypatch, caplog):
    cap, held, empty = 8 << 20, weakref.WeakSet(), torch.empty

    def capped(*size, pin_memory=False, **options):
        tensor = empty(*size, pin_memory=pin_memory, **options)
        if pin_memory:
            store = sum(pins.bytes() for pins in transfer._pins.values())
            if store + sum(x.nbytes() for x in held) + tensor.nbytes > cap:
                raise RuntimeError("CUDA error: out of memory")
            held.add(tensor.untyped_storage())
        return tensor

    model, ids = twins(device="cuda")[0], tokens(6004, device="cuda")

    def answer():
        cache = SparseCache(model.config, kv_type="FP32", max_seq_len=7000)
        parts = ids.split([500] * 12 + [1, 1, 2], 1)
        return [logits(model, part, cache) for part in parts][-3:]

    want = answer()
    monkeypatch.setattr(transfer, "_pins", weakref.WeakKeyDictionary())
    monkeypatch.setattr(transfer, "MAX_PINNED_BYTES", cap)
    monkeypatch.setattr(torch, "empty", capped)
    assert all(map(torch.equal, answer(), want)) and "no longer pinned" in caplog.text


@pytest.mark.gpu
def test_a_step_gives_up_before_a_displays_watchdog_fires(monkeypatch):
    monkeypatch.setattr(native.cuda(), "has_watchdog", lambda _: True)
    attention, tensors = operator("cuda"), qkv(302, "cuda")
    feed(attention, tensors, 0, 300)
    feed(attention, tensors, 300, 301, "generate").cpu()
    monkeypatch.setattr(decoder.Decoder, "_arm", lambda *_: 0)  # the CPU never answers
    start = time.monotonic()
    assert feed(attention, tensors, 301, 302, "generate").isnan().all()
    assert time.monotonic() - start < decoder.TIMEOUT_SECONDS / 2 and decoder.WATCHDOG_SECONDS < 2
    with pytest.raises(RuntimeError, match="stopped waiting"):
        feed(attention, tensors, 301, 302, "generate")


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_table_of_its_own_lies_on_the_host(tied, quantization, monkeypatch, tmp_path):
    build("llama", tie_word_embeddings=tied).save_pretrained(tmp_path)
    answers = []
    for least in (2**62, 0):
        monkeypatch.setattr(embeddings, "MIN_BYTES", least)
        with LLM(tmp_path, device="cuda", quantization=quantization, max_num_seqs=1) as llm:
            answers.append(run(llm, [prompt(50)]))
            assert hasattr(llm.model.get_input_embeddings().weight, "_on_host") == (not least and not tied)
    assert answers[0] == answers[1]


def short_by(monkeypatch, missing):
    """Has only the shortest steps fit the GPU, and those all but for so many bytes."""

    def profile(model, *rest):
        own = profile_memory(model, *rest)
        gpu, length = own.gpu._replace(step_bytes=lambda tokens, _: tokens << 20), own.max_model_len
        free = gpu.step_bytes(512, True) + gpu.buffer_bytes(length, True) + gpu.graph_bytes(1) - missing
        return own._replace(gpu=gpu._replace(free=free + gpu.sequence_bytes(length, True)))

    monkeypatch.setattr("sparse_kv.engine.worker.profile_memory", profile)


@pytest.mark.gpu
@pytest.mark.parametrize(("missing", "head"), [(1, "Q4_0"), (0, "Q8_0")])
def test_a_gpu_that_is_short_of_memory_saves_on_rows_and_then_on_the_head(missing, head, monkeypatch):
    short_by(monkeypatch, missing)
    sparse = {"device": "cuda", "sparse_policy": "SKETCH", "speculative_tokens": 4, "kv_type": "FP32", "budget": 4000}
    sparse["enable_cpu_offload"] = True
    with config_engine("qwen3_5_text", quantization="int4", **sparse) as llm:
        assert llm.model.lm_head.weight.format == head and worker(llm).cache.options.low_memory
        assert not worker(llm).plan.draft_tokens and llm.config.max_num_batched_tokens == 512
        stock = build("qwen3_5_text")
        stock.load_state_dict({name: (x + 0).cpu() for name, x in llm.model.state_dict().items()})
        for ids in (prompt(900), prompt(900) + prompt(600)):
            assert_stock(stock, [ids], run(llm, [ids]))


@pytest.mark.gpu
def test_a_gpu_that_is_short_of_memory_frees_its_hot_rows_before_a_prompt_s_first_layer(monkeypatch):
    short_by(monkeypatch, 0)
    with config_engine(
        "qwen3_5_text", device="cuda", sparse_policy="SKETCH", budget=256, enforce_eager=True, enable_cpu_offload=True
    ) as llm:
        held = []  # at each pass: its tokens, and the layers that have hot rows

        def note(_, args):
            states = [state for sequence in worker(llm).sequences.values() for state in sequence.gpu.values()]
            held.append((args[0].numel(), sum(len(state.hot.words) for state in states)))

        llm.model.get_input_embeddings().register_forward_pre_hook(note)
        for ids in (prompt(2000), prompt(2000) + prompt(100)):
            run(llm, [ids])
        assert any(layers for count, layers in held if count == 1)
        assert {layers for count, layers in held if count > 1} == {0}
