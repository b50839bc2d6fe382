"""The engine's options, as `load` and the commands take them."""

import pytest
import typer

from commands import run_command
from engines import config_engine, engine, folder, greedy, outputs, prompt, run
from sparse_kv import get_context
from sparse_kv.cli.main import app
from sparse_kv.core.native import cpu
from sparse_kv.engine.options import FLAGS


def test_load_is_sparse_and_quantized_over_the_whole_context():
    llm = engine()
    last = outputs(llm, prompt(5000), greedy(4))[-1]
    assert last.usage.latest == cpu.default_budget(1, 5003) < 5000
    assert (llm.config.kv_type, llm.config.max_model_len, llm.config.speculative_tokens) == ("Q8_0", 8192, 15)
    assert llm._engine.cache_bytes() < 5120 * 2 * 2 * 2 * 32 * 1.3


@pytest.mark.parametrize("options", [{}, {"budget": 100}, {"v_type": "q4_0"}, {"kv_type": "BF16"}])
def test_load_answers_as_the_same_config_does(options):
    fields = {"sparse_policy": "SKETCH", "kv_type": "Q8_0", "max_num_batched_tokens": 1024} | options
    assert run(engine(**options), [prompt(1400)]) == run(config_engine(**fields), [prompt(1400)])


def test_load_makes_no_context():
    llm, seen = engine(), []
    with llm.model.register_forward_pre_hook(lambda *_: seen.append(get_context().max_seqlen_q)):
        run(llm, [prompt(9)], 2)
    assert seen == [0, 0]


def test_every_flag_of_the_engine_is_one_of_serve():
    flags = {flag for each in typer.main.get_command(app).commands["serve"].params for flag in each.opts}
    assert {f"--{name.replace('_', '-')}" for name in FLAGS} <= flags


@pytest.mark.parametrize(
    "option",
    [
        {"context": 0},
        {"budget": "few"},
        {"budget": 1.5},
        {"v_type": "Q2"},
        {"cache_gb": 0},
        {"cache_gb": float("nan")},
        {"prefill": None},
        {"quantize": "int3"},
        {"dtype": 16},
        {"device": "tpu"},
        {"threads": True},
        {"cache_dir": 3},
        {"quantization": "int8"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))} is"):
        engine(**option)


def test_an_index_keeps_its_v_type(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "a.txt").write_text("".join(chr(0x102 + i % 200) for i in range(600)), encoding="utf-8")
    sizes = []
    for flags in ([], ["--v-type", "Q4_0"]):
        assert not run_command(monkeypatch, capsys, "index", text, "--model", folder(), "--device", "cpu", *flags)[0]
        sizes.append((index := text.with_suffix(".skv")).stat().st_size)
    asking = ["ask", index, "\u0105", "--device", "cpu", "--json", "--max-new-tokens", 2]
    code, out, err = run_command(monkeypatch, capsys, *asking)
    assert not code and '"read_tokens": 0' in out and sizes[1] != sizes[0], err
    assert "v_type" in run_command(monkeypatch, capsys, *asking, "--v-type", "Q8_0")[2]
