"""The settings that an evaluation compares with dense attention."""

import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from sparse_kv.core import checks
from sparse_kv.core.defaults import PLAIN_Q4
from sparse_kv.core.native import cpu
from sparse_kv.core.options import ANCHORS, FORMATS
from sparse_kv.policies.base import SparsePolicy, checked_policy
from sparse_kv.policies.factory import PREFILLS, SparsePolicyType, create_sparse_policy

SELECTORS = (*ANCHORS, "WINDOW")


@dataclass
class Setting:
    """One way to store and attend, to be scored."""

    selector: str  # or "dense"
    budget: int | None
    kv_type: str
    options: dict[str, Any] = field(repr=False)  # for SparseCache
    prefill: SparsePolicy | None = None  # the policy that prefills the document
    quantization: str | None = None  # of the weights, which then read the document too

    @property
    def reads_questions(self) -> bool:
        """Whether questions attend its own cache, densely or by an extend step, and so carry its format's errors."""
        return self.options.get("anchor_type") == "SKETCH"

    @property
    def extend_tokens(self) -> int:
        return int(self.options.get("extend_tokens", 1))


def parse_budget(text: str, length: int) -> int:
    """Parses a number of tokens, a share of the length such as 1/64, or "auto" for the default."""
    if text == "auto":
        return cpu.default_budget(1, length)
    try:
        amount = Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"budget is {text!r}, and needs a number of tokens, a share such as 1/64, or auto") from None
    return checks.integer("budget", round(amount * length if amount < 1 else amount), 1)


def load_policy(text: str) -> SparsePolicy:
    """Makes a policy from a type's name, or from module:name of a policy or of a callable with no arguments."""
    module, colon, name = text.partition(":")
    if not colon and text.upper() in SparsePolicyType.__members__:
        return create_sparse_policy(text)
    if not (name.isidentifier() and all(part.isidentifier() for part in module.split("."))):
        raise ValueError(
            f"policy is {text!r}, and needs module:Class or one of {', '.join(SparsePolicyType.__members__)}"
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
        return checked_policy(name, found() if callable(found) else found)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"policy is {text!r}, which cannot be loaded: {error}") from error


def policy_settings(
    policies: Sequence[str], prefills: Sequence[str], kv_type: str, decodings: Sequence[Setting]
) -> list[Setting]:
    """Makes a setting of each policy, then of each prefill policy alone and before each of `decodings`."""
    kv_type, settings = checks.choice("kv_type", kv_type, (*FORMATS, PLAIN_Q4)), []
    for text in policies:
        policy = load_policy(text)
        options = _format_options(kv_type) | {"policy": policy}
        settings.append(Setting(text, None, kv_type, options, policy if policy._prefills() else None))
    alone = Setting("dense", None, kv_type, _format_options(kv_type) | {"budget": None})
    for name in (checks.choice("prefill", name, PREFILLS) for name in prefills):
        policy = create_sparse_policy(PREFILLS[name], min_length=0)  # or a short document would say nothing about it
        settings += [replace(x, selector=f"{name} + {x.selector}", prefill=policy) for x in (alone, *decodings)]
    return settings


def quantized_settings(quantization: str, kv_type: str, decodings: Sequence[Setting]) -> list[Setting]:
    """Makes a setting of quantized weights alone, and one with each of `decodings`."""
    kv_type = checks.choice("kv_type", kv_type, (*FORMATS, PLAIN_Q4))
    alone = Setting("dense", None, kv_type, _format_options(kv_type) | {"budget": None})
    return [
        replace(x, selector=f"{quantization} + {x.selector}", quantization=quantization) for x in (alone, *decodings)
    ]


def _format_options(name: str) -> dict[str, Any]:
    return {"kv_type": "Q4_0", "key_transform": False} if name == PLAIN_Q4 else {"kv_type": name}


def settings_for(
    length: int,
    selectors: Sequence[str],
    budgets: Sequence[str],
    kv_type: str,
    formats: Sequence[str],
    extends: Sequence[int] = (1,),
) -> list[Setting]:
    """Makes a setting of each selector at each budget in `kv_type`, then of dense attention in each of `formats`.

    SKETCH, which the commands use, has one for each value of `extend_tokens` in `extends`.
    """
    kv_type = checks.choice("kv_type", kv_type, (*FORMATS, PLAIN_Q4))
    settings = []
    for budget in dict.fromkeys(parse_budget(text, length) for text in budgets):
        for selector in (checks.choice("selector", name, SELECTORS) for name in selectors):
            options = _format_options(kv_type) | {"budget": budget, "anchor_type": selector}
            if selector == "WINDOW":
                options |= {"anchor_type": "EXACT", "local_windows_len": max(1, budget - cpu.SINK_TOKENS)}
            if selector in ("FIXED", "DYNAMIC"):
                options["anchor_num"] = 2  # as many bytes as QUEST
            for tokens in extends if selector == "SKETCH" else (1,):
                settings.append(Setting(selector, budget, kv_type, options | {"extend_tokens": tokens}))
    for name in (checks.choice("format", name, (*FORMATS, PLAIN_Q4)) for name in formats):
        settings.append(Setting("dense", None, name, _format_options(name) | {"budget": None}))
    return settings
