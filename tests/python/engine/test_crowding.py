"""Decoding on a CPU beside other programs."""

import os
import subprocess
import sys
import time

import pytest
import torch

from engines import engine, greedy, outputs, prompt
from sparse_kv.core import pool


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_the_time_of_another_process_counts_as_others():
    cpus = os.sched_getaffinity(0)
    before = pool.others_seconds(cpus)
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"], check=True)
    assert pool.others_seconds(cpus) - before > 0.2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("threads", [None, 2])
def test_decoding_leaves_busy_cpus_alone_and_gives_the_same_logprobs(threads, two_threads, monkeypatch):
    monkeypatch.setattr(pool, "LOAD_SECONDS", 0)
    monkeypatch.setattr(pool.cpu, "usable_cores", lambda: 2)
    answers, used = [], []
    for busy in (0, os.cpu_count()):
        monkeypatch.setattr(pool, "others_seconds", lambda _, busy=busy: busy * time.monotonic())
        llm = engine(threads=threads, quantize="int8")
        with llm.model.register_forward_pre_hook(lambda *_: used.append(torch.get_num_threads())):
            answers.append([output.logprobs for output in outputs(llm, prompt(1500), greedy(3, logprobs=2))])
    assert answers[0] == answers[1] and torch.get_num_threads() == 2
    assert used == [2] * 6 + [threads or 1] * 2
