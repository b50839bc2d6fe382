"""MInference and XAttention beside dense causal attention, at Llama-8B's shape. Times include the estimate.

Random queries and keys have no sparsity to find, so these are built with sinks, columns and diagonals. On a GPU the
peer is cuDNN. Each policy's threshold or budget is set to reach each density. `error` is relative to dense attention.
"""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import harness
from harness import K
from sparse_kv import MInferencePolicy, SparseCache, XAttentionPolicy
from sparse_kv.bench import plots
from sparse_kv.bench.workloads import HEAD_DIM, KV_HEADS, Q_HEADS
from sparse_kv.models.forward import last_logits
from sparse_kv.models.hook import attention
from sparse_kv.ops import prefill
from sparse_kv.ops.history import History
from sparse_kv.ops.prefill import AttentionParams
from sparse_kv.policies.prefill import PatternPolicy

PARAMS = AttentionParams(HEAD_DIM**-0.5)
WAVES, PEAK, COLUMNS = 48, 8.0, 32
# Each takes a setting from 0 to 1, with which its density grows. `norm` undoes the estimate's temperature.
POLICIES: dict[str, Callable[[float], PatternPolicy]] = {
    "MInference": lambda x: MInferencePolicy(adaptive_budget=1e-3 ** (1 - x), min_length=0),
    "XAttention": lambda x: XAttentionPolicy(threshold=1 - 1e-4**x, norm=0.5, min_length=0),
    "XAttention, stride 16": lambda x: XAttentionPolicy(16, 1 - 1e-4**x, norm=0.5, min_length=0),
}


def planted(length: int, device: str) -> list[torch.Tensor]:
    """Makes q, k and v in which each head attends the 4 first keys, 32 others, its recent keys and a far diagonal."""
    torch.manual_seed(0)
    dtype, group = torch.bfloat16 if device == "cuda" else torch.float32, Q_HEADS // KV_HEADS
    q, k, v = (
        torch.randn(length, heads, HEAD_DIM, dtype=dtype, device=device) for heads in (Q_HEADS, KV_HEADS, KV_HEADS)
    )
    q, k, positions = q.mul_(0.1), k.mul_(0.1), torch.arange(length, device=device)[:, None]
    for head in range(KV_HEADS):
        rates = torch.randn(WAVES, device=device) * 256 / length

        def code(shift: int, rates: torch.Tensor = rates) -> torch.Tensor:
            """Encodes positions so that, as in rotary embedding, a product depends on distance. It peaks at `shift`."""
            angles = (positions - shift) * rates
            return torch.cat([angles.cos(), angles.sin()], 1)

        k[:, head, : 2 * WAVES] += code(0)
        k[:4, head, -1] = math.log(length)
        k[torch.randint(4, length, (COLUMNS,)), head, -1] = math.log(length) - 4
        for member in range(head * group, (head + 1) * group):
            far = int(torch.randint(length // 16, length // 2, ()))
            q[:, member, : 2 * WAVES] += (code(0) + code(far)) * (PEAK / WAVES / PARAMS.scale)
    q[:, :, -1] = 1 / PARAMS.scale
    return [q, k, v]


def seconds(work: Callable[[], torch.Tensor], repeats: int) -> tuple[float, torch.Tensor]:
    times = []
    for _ in range(repeats):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        out = work()
        out[(0,) * out.dim()].item()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times), out


def density(policy: PatternPolicy, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> float:
    pattern = policy._pattern(q, 0, History.of(k, v), PARAMS)
    return 1.0 if pattern is None else 1 - pattern.left_out() / (len(q) * (len(q) + 1) / 2)


def setting_for(name: str, target: float, tensors: list[torch.Tensor], guess: float) -> tuple[float, float]:
    """Searches for the setting whose density is the target or a little more, and returns both."""
    low, high = (0.0, 0.005), (1.0, 1.0)
    for _ in range(12):
        tried = guess, density(POLICIES[name](guess), *tensors)
        if target <= tried[1] < 1.05 * target:
            break
        low, high = (tried, high) if tried[1] < target else (low, tried)
        way = math.log(1.02 * target / low[1]) / math.log(high[1] / low[1])
        guess = low[0] + (high[0] - low[0]) * min(0.95, max(0.05 if tried[1] > target / 2 else 0.3, way))
    return tried


def layers(report: harness.Report, length: int, targets: list[float], device: str, settings: dict[str, float]) -> None:
    """Times one layer, with everything on the device. `settings` are guesses, and become those of the last target."""
    tensors, repeats = planted(length, device), 2 if length > 256 * K or device == "cpu" else 5
    dense, want = seconds(lambda: prefill.attend(*tensors, 0, PARAMS)[0], repeats)
    report.add(policy="dense", tokens=length, ms=1e3 * dense)
    for name, target in itertools.product(POLICIES, targets):
        settings[name], reached = setting_for(name, target, tensors, settings.get(name, 0.5))
        policy, history = POLICIES[name](settings[name]), History.of(*tensors[1:])
        took, got = seconds(lambda p=policy: p.sparse_prefill_attention(*tensors, 0), repeats)
        estimate, _ = seconds(
            lambda p=policy, h=history: getattr(p._pattern(tensors[0], 0, h, PARAMS), "blocks", h.k), 1
        )
        error = ((got[::16] - want[::16]).float().norm() / want[::16].float().norm()).item()
        row = {
            "policy": name,
            "tokens": length,
            "setting": vars(policy).get("threshold") or vars(policy)["adaptive_budget"],
            "density": reached,
        }
        report.add(**row, ms=1e3 * took, estimate_ms=1e3 * estimate, speedup=dense / took, error=error)


def whole_prefill(report: harness.Report, length: int, chunk: int, settings: dict[str, float]) -> None:
    """Times the random-weight model's prefill into host RAM, with the planted queries and keys in every layer."""
    model, (q, k, _) = harness.llama_8b(), (x.transpose(0, 1)[None] for x in planted(length, "cuda"))

    def planting(module: Any, query: torch.Tensor, key: Any, *rest: Any, **more: Any) -> Any:
        some = slice(key.target.position(), key.target.position() + query.shape[2])
        key.keys = k[:, :, some]
        return attention(module, q[:, :, some], key, *rest, **more)

    def read(cache: SparseCache, tokens: int) -> torch.Tensor:
        return [last_logits(model, cache, ids) for ids in harness.random_ids(tokens).split(chunk, 1)][-1]

    harness.use_attention(model, planting)
    policies = {name: POLICIES[name](settings[name]) for name in ("MInference", "XAttention")} | {"dense": None}
    for name, policy in policies.items():
        cache = SparseCache(model.config, "auto", policy=policy)
        read(cache, 3 * chunk if policy is None else 2 * chunk)  # cuDNN and Triton compile
        cache = SparseCache(model.config, "auto", policy=policy)
        took, _ = seconds(lambda c=cache: read(c, length), 1)
        report.add(whole_prefill=name, tokens=length, density=cache.stats()["prefill_density"], s=took)


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    """Time against density, at the length that has the most figures."""
    rows = [row for row in rows if "policy" in row]
    length = statistics.mode(row["tokens"] for row in rows)
    with plots.figure(path) as (axes,):
        for name in ["dense", *POLICIES]:
            line = [row for row in rows if (row["policy"], row["tokens"]) == (name, length)]
            if name == "dense":
                axes.axhline(line[0]["ms"], color="black", linestyle="--", label=name)
            else:
                axes.plot(
                    *zip(*sorted((100 * x["density"], x["ms"]) for x in line), strict=True), marker="o", label=name
                )
        axes.set(xlabel="density (%)", ylabel="ms per layer", title=f"{length:,} tokens", xlim=0, ylim=0)
        axes.legend()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--short", type=int, nargs="*", default=[4, 8, 16, 32], help="lengths to run at half density")
    parser.add_argument("--lengths", type=int, nargs="*", default=[128, 512], help="in units of 1,024, as above")
    parser.add_argument("--chunk", type=int, default=16, help="of a whole prefill of the first length; 0 for none")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report = harness.Report(args.output, f"sparse_prefill_{args.device}")
    settings: dict[str, float] = {}
    for length in args.short:
        layers(report, length * K, [0.5], args.device, settings)
    for length in args.lengths[:1]:
        layers(report, length * K, [0.4, 0.2, 0.05, 0.1], args.device, settings)
        if plots.available():
            plot(report.rows, args.output / "sparse_prefill.png")
    for length in args.lengths[1:]:
        layers(report, length * K, [0.1], args.device, dict(settings))
    if args.lengths and args.chunk and args.device == "cuda":
        whole_prefill(report, args.lengths[0] * K, args.chunk * K, settings)


if __name__ == "__main__":
    main()
