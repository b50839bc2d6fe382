"""The settings that an evaluation compares with dense attention."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from sparse_kv.core import checks
from sparse_kv.core.native import cpu
from sparse_kv.core.options import ANCHORS, FORMATS

SELECTORS = (*ANCHORS, "WINDOW")
PLAIN_Q4 = "Q4_0-PLAIN"  # ggml's, without the key transform


@dataclass
class Setting:
    selector: str  # or "dense"
    budget: int | None
    kv_type: str
    options: dict[str, Any] = field(repr=False)  # for SparseCache


def parse_budget(text: str, length: int) -> int:
    """A number of tokens, a share of the length such as 1/64, or "auto" for the default."""
    if text == "auto":
        return cpu.default_budget(1, length)
    try:
        amount = Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"budget is {text!r}, and needs a number of tokens, a share such as 1/64, or auto") from None
    return checks.integer("budget", round(amount * length if amount < 1 else amount), 1)


def _format_options(name: str) -> dict[str, Any]:
    return {"kv_type": "Q4_0", "key_transform": False} if name == PLAIN_Q4 else {"kv_type": name}


def settings_for(
    length: int, selectors: Sequence[str], budgets: Sequence[str], kv_type: str, formats: Sequence[str]
) -> list[Setting]:
    """Each selector at each budget in `kv_type`, then dense attention in each of `formats`."""
    kv_type = checks.choice("kv_type", kv_type, (*FORMATS, PLAIN_Q4))
    settings = []
    for budget in dict.fromkeys(parse_budget(text, length) for text in budgets):
        for selector in (checks.choice("selector", name, SELECTORS) for name in selectors):
            options = _format_options(kv_type) | {"budget": budget, "anchor_type": selector}
            if selector == "WINDOW":
                options |= {"anchor_type": "EXACT", "local_windows_len": max(1, budget - cpu.SINK_TOKENS)}
            if selector in ("FIXED", "DYNAMIC"):
                options["anchor_num"] = 2  # as many bytes as QUEST
            settings.append(Setting(selector, budget, kv_type, options))
    for name in (checks.choice("format", name, (*FORMATS, PLAIN_Q4)) for name in formats):
        settings.append(Setting("dense", None, name, _format_options(name) | {"budget": None}))
    return settings
