"""`sparse-kv bench` on a tiny working set. No time is asserted."""

import json

import pytest

from sparse_kv import CPUInfer
from sparse_kv.bench import workloads
from sparse_kv.cli.bench import bench


def test_it_writes_a_share_of_the_roofline_for_each_kernel_and_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workloads, "working_set", lambda: 4 << 20)
    bench("dense,peers,sparse,threads,wide", 4096, None, tmp_path, 2)
    rows = json.loads((tmp_path / "kernels.json").read_text())["rows"]
    timed = {row["kernel"]: row for row in rows if "of_roofline" in row}
    assert {"dense Q4_0, 4K", "sketch scan, 16K", "2,048 gathered rows per head, Q8_0"} <= set(timed)
    dense = timed["dense FP16, 4K"]
    assert dense["of_roofline"] == pytest.approx(4096 * 4096 / dense["ms"] / 1e6 / dense["read_gb_per_s"])
    assert "torch" in capsys.readouterr().out and (tmp_path / "kernels.png").read_bytes().startswith(b"\x89PNG")


def test_a_kernel_is_set_beside_the_best_pattern_of_reading_at_the_same_time(monkeypatch):
    """The machine is four times slower from the second round on, and one pattern reads twice as fast as the rest."""
    monkeypatch.setattr(workloads, "working_set", lambda: 4 << 20)
    pool, rounds = CPUInfer(1), []
    roofline, kernel = workloads.Roofline(pool), workloads.Probe("kernel", pool, [], 1 << 20)

    def seconds(pool, tasks, repeats):
        if tasks is kernel.tasks:
            rounds.append(4 if rounds else 1)
        return rounds[-1] * (1 if tasks is roofline._probes[3].tasks else 2)

    monkeypatch.setattr(workloads, "seconds_per_task", seconds)
    timing, bandwidth = roofline.beside(kernel)
    assert (timing.seconds, bandwidth) == (8, 1 << 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"sections": "dense,fast"}, "sections is"), ({"tokens": 1000}, "tokens is"), ({"llama_cpp": True}, "no libggml")],
)
def test_bad_arguments_are_refused(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bench(**{name: tmp_path if value is True else value for name, value in arguments.items()}, output=tmp_path)
