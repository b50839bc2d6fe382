"""Selection on a real model's queries, keys and values.

`capture` runs SmolLM2 on the CPU and saves some layers' tensors. `replay` needs no model: it generates the last
tokens on each device there is, and reports how much of the selection changes from step to step, and how far the
devices are from each other and from float64.
"""

import argparse
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import harness
from rig import Rig
from sparse_kv import SparseCache
from sparse_kv.attention.batch import Mode
from sparse_kv.core.defaults import DEFAULT_MODEL
from sparse_kv.documents.model import DocumentModel
from sparse_kv.documents.text import filler

LENGTH, STEPS = 7400, 256


@torch.inference_mode()
def capture(path: Path, layers: list[int]) -> None:
    model, saved = DocumentModel(DEFAULT_MODEL, device="cpu"), {}

    def attention(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **more: Any) -> Any:
        if module.layer_idx in layers:
            saved[module.layer_idx] = [x[0].transpose(0, 1).half() for x in (q[:, :, -STEPS:], k, v)]
        return sdpa_attention_forward(module, q, k, v, *rest, **more)

    harness.use_attention(model.weights, attention)
    model.weights(model.tensor(model.chat.document(filler())[:LENGTH]), use_cache=False, logits_to_keep=1)
    torch.save(saved, path)


def generate(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> tuple[torch.Tensor, list[set[Any]]]:
    """Decodes, and returns each step's output and the rows chosen between the sink and the window."""
    sizes = {"num_attention_heads": q.shape[1], "num_key_value_heads": k.shape[1], "hidden_size": q[0].numel()}
    rig = Rig.of(SparseCache(SimpleNamespace(num_hidden_layers=1, **sizes), **options), q)
    rig.write(0, 0, k[:-STEPS], v[:-STEPS])
    outputs, chosen = [], []
    for length, token in enumerate(zip(q, k[-STEPS:], v[-STEPS:], strict=True), len(k) - STEPS + 1):
        outputs.append(rig.attend(Mode.DECODE, -1, *(x[None] for x in token)))
        chosen.append({(head, i) for head, i in harness.selected(rig) if 4 <= i < length - 64})
    return torch.cat(outputs).double().cpu(), chosen


def replay(path: Path, output: Path) -> None:
    report = harness.Report(output, "captured")
    devices = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    for layer, tensors in torch.load(path, weights_only=True).items():
        q, k, v = (x.double().transpose(0, 1) for x in tensors)
        causal = torch.ones(STEPS, LENGTH, dtype=torch.bool).tril(LENGTH - STEPS)
        exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, causal, enable_gqa=True).transpose(0, 1)
        row: dict[str, float] = {}
        picks = {}
        for device in devices:
            mine = [x.to(device, torch.float32) for x in tensors]
            dense, _ = generate(*mine, budget=None, kv_type="FP32")
            sparse, picks[device] = generate(*mine)
            row[f"{device}_dense_error"] = float((dense - exact).norm() / exact.norm())
            row[f"{device}_sparse_error"] = float((sparse - exact).norm() / exact.norm())
        for name, pairs in {
            "change": (picks["cpu"][1:], picks["cpu"]),
            "devices_differ": (picks["cpu"], picks[devices[-1]]),
        }.items():
            row[name] = sum(len(a - b) for a, b in zip(*pairs, strict=False)) / sum(map(len, pairs[0]))
        report.add(layer=layer, **row)
    report.add(layer="mean", **{key: sum(row[key] for row in report.rows) / len(report.rows) for key in row})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["capture", "replay"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, nargs="+", default=list(range(30)))
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    if args.action == "capture":
        capture(args.file, args.layers)
    else:
        replay(args.file, args.output)


if __name__ == "__main__":
    main()
