"""An evaluation's results as rows, a table and plots."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparse_kv.bench import plots
from sparse_kv.evaluation.run import Result
from sparse_kv.evaluation.tasks import TASKS

Row = dict[str, Any]


def interval(right: int, cases: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval for a share."""
    z = 1.96
    centre, spread = right + z * z / 2, z * math.sqrt(right * (cases - right) / cases + z * z / 4)
    return max(0.0, (centre - spread) / (cases + z * z)), min(1.0, (centre + spread) / (cases + z * z))


def summarize(results: Sequence[Result]) -> list[Row]:
    """Makes a row of each result. The results have one length, and the dense one comes first."""
    dense, rows = results[0], []
    for result in (result for result in results if result.cases):
        pairs = list(zip(dense.cases, result.cases, strict=False))
        right, dense_right = sum(ours.right for _, ours in pairs), sum(theirs.right for theirs, _ in pairs)
        drifts = {kind: drift for kind, drift in result.drift.items() if drift.tokens}
        tokens = sum(drift.tokens for drift in drifts.values())
        rows.append(
            {
                "length": result.length,
                "selector": result.selector,
                "budget": result.budget,
                "kv_type": result.kv_type,
                "extend_tokens": result.extend_tokens,
                "cases": len(pairs),
                "score": right / len(pairs),
                "interval": interval(right, len(pairs)),
                "share_of_dense": right / dense_right if dense_right else None,
                "lost": sum(theirs.right and not ours.right for theirs, ours in pairs),
                "gained": sum(ours.right and not theirs.right for theirs, ours in pairs),
                "tasks": {task: statistics.fmean(c.right for c in result.cases if c.task == task) for task in TASKS},
                "kl": {"all": sum(drift.kl for drift in drifts.values()) / tokens}
                | {kind: drift.kl / drift.tokens for kind, drift in drifts.items()},
                "top1": {"all": sum(drift.agreed for drift in drifts.values()) / tokens}
                | {kind: drift.agreed / drift.tokens for kind, drift in drifts.items()},
                "mass": statistics.fmean(result.mass) if result.mass else None,
                "prefill_density": statistics.fmean(result.density) if result.density else None,
                "needles": [dataclasses.asdict(case) for case in result.cases if case.task == "needle"],
            }
        )
    return rows


def label(row: Row) -> str:
    """Names a row's selector, and says if it read the questions sparsely."""
    return f"{row['selector']}, extend {row['extend_tokens']}" if row["extend_tokens"] > 1 else str(row["selector"])


def table(rows: Sequence[Row]) -> str:
    """Formats the rows as a Markdown table."""

    def shown(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    sparse_prefill = any(row.get("prefill_density") for row in rows)
    lines = [
        "length|selector|budget|format|cases|score (95% interval)|of dense|lost, gained"
        "|KL|KL answers|KL text|KL generation|top-1|mass" + "|prefill density" * sparse_prefill,
        "|".join(["---"] * (14 + sparse_prefill)),
    ]
    for row in rows:
        low, high = row["interval"]
        cells = [row["length"], label(row), shown(row["budget"], "d"), row["kv_type"], row["cases"]]
        cells += [f"{row['score']:.0%} ({low:.0%} to {high:.0%})", shown(row["share_of_dense"], ".1%")]
        cells += [f"{row['lost']}, {row['gained']}"]
        cells += [shown(row["kl"].get(kind), ".5f") for kind in ("all", "answers", "text", "generation")]
        cells += [f"{row['top1']['all']:.1%}", shown(row["mass"], ".1%")]
        lines.append("|".join(map(str, cells + [shown(row.get("prefill_density"), ".1%")] * sparse_prefill)))
    return "".join(f"| {line.replace('|', ' | ')} |\n" for line in lines)


def plot_scores(rows: Sequence[Row], path: Path) -> None:
    """Plots score and KL against budget, at the longest length."""
    rows = [row for row in rows if row["length"] == max(row["length"] for row in rows)]
    with plots.figure(path, 2) as (scores, kls):
        scores.axhline(rows[0]["score"], color="black", linestyle="--", label="dense")
        selectors = dict.fromkeys(label(row) for row in rows if row["budget"])
        for selector, marker in zip(selectors, itertools.cycle("sx^vD+")):
            line = sorted((row for row in rows if label(row) == selector), key=lambda row: row["budget"])
            budgets = [row["budget"] for row in line]
            errors = [[abs(row["interval"][side] - row["score"]) for row in line] for side in (0, 1)]
            scores.errorbar(budgets, [row["score"] for row in line], errors, marker=marker, capsize=3, label=selector)
            kls.plot(budgets, [max(row["kl"]["all"], 1e-7) for row in line], marker=marker)
        scores.set(xscale="log", xlabel="budget (tokens)", ylabel="task score", title=f"{rows[0]['length']:,} tokens")
        kls.set(xscale="log", yscale="log", xlabel="budget (tokens)", ylabel="KL from dense")
        ticks = sorted({row["budget"] for row in rows if row["budget"]})
        for axes in (scores, kls):
            axes.set_xticks(ticks, ticks)
            axes.set_xticks([], minor=True)
        scores.legend()


def plot_needles(rows: Sequence[Row], path: Path) -> None:
    """Plots the needles found by depth and length: dense, and each selector at its first budget."""
    lengths = sorted({row["length"] for row in rows})
    depths = sorted({needle["depth"] for needle in rows[0]["needles"]})
    selectors = list(dict.fromkeys(map(label, rows)))
    with plots.figure(path, len(selectors), width=2.6) as panels:
        for panel, selector in zip(panels, selectors, strict=True):
            columns = [next(r for r in rows if (label(r), r["length"]) == (selector, n))["needles"] for n in lengths]
            grid = [
                [statistics.fmean(x["right"] for x in column if x["depth"] == d) for column in columns] for d in depths
            ]
            image = panel.imshow(grid, vmin=0, vmax=1, cmap="RdYlGn", aspect="auto")
            panel.set_xticks(range(len(lengths)), lengths)
            panel.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
            panel.set(title=selector, xlabel="length")
        panels[0].set_ylabel("depth")
        panels[0].figure.colorbar(image, label="found")
