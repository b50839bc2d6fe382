"""`sparse-kv bench` on a tiny working set. No time is asserted."""

import json

import pytest

from sparse_kv.cli.bench import bench
from sparse_kv.tools.bench import workloads


def test_it_writes_a_share_of_the_roofline_for_each_kernel_and_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workloads, "working_set", lambda: 4 << 20)
    bench("dense,peers,sparse,threads,wide", 4096, None, tmp_path, 2)
    rows = json.loads((tmp_path / "kernels.json").read_text())["rows"]
    timed = {row["kernel"]: row for row in rows if "of_roofline" in row}
    assert {"dense Q4_0, 4K", "sketch scan, 16K", "2,048 gathered rows per head, Q8_0"} <= set(timed)
    read, dense = rows[0]["gb_per_s"], timed["dense FP16, 4K"]
    assert dense["of_roofline"] == pytest.approx(4096 * 4096 / dense["ms"] / 1e6 / read)
    assert "torch" in capsys.readouterr().out and (tmp_path / "kernels.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"sections": "dense,fast"}, "sections is"), ({"tokens": 1000}, "tokens is"), ({"llama_cpp": True}, "no libggml")],
)
def test_bad_arguments_are_refused(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bench(**{name: tmp_path if value is True else value for name, value in arguments.items()}, output=tmp_path)
