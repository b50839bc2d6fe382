"""An evaluation's results as rows, a table and plots."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparse_kv.bench import plots
from sparse_kv.evaluation.results import KINDS, Result

Row = dict[str, Any]
Z = 1.96  # for intervals of 95%


def interval(right: int, cases: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval for a share."""
    centre, spread = right + Z * Z / 2, Z * math.sqrt(right * (cases - right) / cases + Z * Z / 4)
    return max(0.0, (centre - spread) / (cases + Z * Z)), min(1.0, (centre + spread) / (cases + Z * Z))


def balance(differences: Sequence[int], sizes: Sequence[int]) -> tuple[float, float, float]:
    """Returns the cases gained less those lost, as a share of all, and its 95% interval.

    Each question brings its own difference and its number of cases, since those of one answer fail together. With one
    case each, this is Agresti and Min's interval for paired shares, which is not empty when nothing differs.
    """
    total, cases = sum(differences), sum(sizes)
    centre = total / (cases + 2)
    squares = sum((difference - size * centre) ** 2 for difference, size in zip(differences, sizes, strict=True))
    spread = Z * math.sqrt(squares + 1 + 2 * centre**2) / (cases + 2)
    return total / cases, centre - spread, centre + spread


def _paired(dense: Result, result: Result, outcome: str) -> Row:
    """Compares one outcome of each case that has it: "right" or "written"."""
    questions = [
        [(case.task, getattr(theirs, outcome), getattr(case, outcome)) for theirs, case in zip(*both, strict=True)]
        for both in zip(dense.questions, result.questions, strict=True)
        if getattr(both[0][0], outcome) is not None
    ]
    cases = [case for question in questions for case in question]
    dense_right, right = sum(theirs for _, theirs, _ in cases), sum(ours for *_, ours in cases)
    share, *bounds = balance([sum(b - a for _, a, b in x) for x in questions], [len(x) for x in questions])
    tasks = dict.fromkeys(task for task, *_ in cases)
    return {
        "cases": len(cases),
        "right": right,
        "score": right / len(cases),
        "interval": interval(right, len(cases)),
        "share_of_dense": right / dense_right if dense_right else None,
        "lost": sum(theirs and not ours for _, theirs, ours in cases),
        "gained": sum(ours and not theirs for _, theirs, ours in cases),
        "balance": share,
        "balance_interval": bounds,
        "tasks": {task: statistics.fmean(ours for own, _, ours in cases if own == task) for task in tasks},
    }


def summarize(results: Sequence[Result]) -> list[Row]:
    """Makes a row of each result. They are of the same trials, and the reference's comes first."""
    dense, rows = results[0], []
    for result in results:
        drifts = {kind: drift for kind, drift in result.drift.items() if drift.tokens}
        tokens = sum(drift.tokens for drift in drifts.values())
        rows.append(
            {
                "length": result.length,
                "selector": result.selector,
                "budget": result.budget,
                "kv_type": result.kv_type,
                "extend_tokens": result.extend_tokens,
                **_paired(dense, result, "right"),
                "free": _paired(dense, result, "written") | {"verbatim": statistics.fmean(result.verbatim)},
                "kl_tokens": tokens,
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
    """Formats the rows as two Markdown tables: of free answers, and of teacher forcing."""

    def shown(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    def scores(row: Row, paired: Row) -> dict[str, Any]:
        low, high = paired["balance_interval"]
        difference = {
            "lost, gained": f"{paired['lost']}, {paired['gained']}",
            "balance (95% interval)": f"{paired['balance']:+.1%} ({low:+.1%} to {high:+.1%})",
        }
        return {
            "length": row["length"],
            "selector": label(row),
            "budget": shown(row["budget"], "d"),
            "format": row["kv_type"],
            "right": f"{paired['right']} of {paired['cases']}",
        } | (dict.fromkeys(difference, "") if row["kv_type"] == "exact" else difference)

    def distances(row: Row) -> dict[str, Any]:
        cells = {f"KL {kind}".removesuffix(" all"): shown(row["kl"].get(kind), ".5f") for kind in ("all", *KINDS)}
        cells |= {"top-1": f"{row['top1']['all']:.1%}", "mass": shown(row["mass"], ".1%")}
        sparse_prefill = any(each["prefill_density"] for each in rows)
        return cells | ({"prefill density": shown(row["prefill_density"], ".1%")} if sparse_prefill else {})

    free = [scores(row, row["free"]) | {"word for word": f"{row['free']['verbatim']:.0%}"} for row in rows]
    forced = [scores(row, row) | distances(row) for row in rows]
    return f"Free answers:\n\n{_markdown(free)}\nTeacher forcing:\n\n{_markdown(forced)}"


def _markdown(rows: Sequence[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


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
