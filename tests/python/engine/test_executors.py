"""Tensor parallelism over gloo, against one rank."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
import transformers

from engines import assert_stock, config_engine, folder, prompt, run, worker
from sparse_kv import LLM, Config, SamplingParams, SparsePolicy

SECOND_RANK = """
import json, sys
from sparse_kv import LLM, SamplingParams
llm = LLM(sys.argv[1], tensor_parallel_size=2, max_num_batched_tokens=100, device="cpu")
prompts = json.loads(sys.argv[2])
outputs = llm.generate(prompts, [SamplingParams(0, 6), SamplingParams(0, 6), SamplingParams(1, 6)], False)
print(json.dumps(outputs), flush=True)
llm.generate([[5]], use_tqdm=False)
"""


def test_sizes_that_do_not_divide_the_kv_heads_are_refused():
    hf_config = transformers.LlamaConfig(hidden_size=576, num_attention_heads=9, num_key_value_heads=3)
    with pytest.raises(ValueError, match=r"tensor_parallel_size is 2.*3 KV heads; these sizes work: 1, 3$"):
        Config(folder(), hf_config=hf_config, tensor_parallel_size=2)


def test_a_policy_that_other_ranks_cannot_import_is_refused():
    class Local(SparsePolicy):
        pass

    with pytest.raises(ValueError, match="policy cannot be pickled"):
        config_engine(tensor_parallel_size=2, policy=Local())


@pytest.mark.hub
def test_smollm2_on_three_ranks_equals_transformers_and_a_dead_rank_is_an_error():
    name, threads = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.get_num_threads()
    with LLM(name, dtype="float32", tensor_parallel_size=3, device="cpu") as llm:
        prompts = [llm.tokenizer.encode(text) for text in ("The capital of France is", "Hi")]
        answers = run(llm, prompts, 4)
        assert worker(llm).cache.store.shape.kv_heads == 1
        assert worker(llm).cache.workers.threads <= max(1, os.cpu_count() // 3)
        workers = llm._engine.executor._processes
        llm.model.model.layers[3].register_forward_hook(lambda *_: workers[1].kill())
        with pytest.raises(RuntimeError, match="rank 2 with status -9"):
            run(llm, prompts)
        with pytest.raises(RuntimeError, match="ranks have stopped"):
            run(llm, prompts)
    assert all(each.poll() is not None for each in workers) and torch.get_num_threads() == threads
    assert_stock(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompts, answers)


def test_ranks_launched_as_by_torchrun_agree_and_notice_different_requests(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (shared | {"RANK": "0", "LOCAL_RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    prompts = [prompt(150), prompt(150)[:120] + prompt(4), prompt(3)]
    command = [sys.executable, "-c", SECOND_RANK, folder(), json.dumps(prompts)]
    environment = os.environ | {"RANK": "1", "LOCAL_RANK": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as other:
        try:
            with LLM(folder(), tensor_parallel_size=2, max_num_batched_tokens=100, device="cpu") as llm:
                outputs = llm.generate(
                    prompts, [SamplingParams(0, 6), SamplingParams(0, 6), SamplingParams(1, 6)], False
                )
                mine, theirs = os.sched_getaffinity(0), os.sched_getaffinity(other.pid)
                with pytest.raises(RuntimeError, match="different requests"):
                    run(llm, [[6]])
            assert json.loads(other.stdout.readline()) == outputs
        finally:
            other.kill()
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
    assert mine | theirs == os.sched_getaffinity(0) and (len(mine | theirs) == 1 or not mine & theirs)
    assert_stock("llama", prompts[:2], [output["token_ids"] for output in outputs[:2]])
