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
from sparse_kv.core.options import ANCHOR_COUNTS, ANCHORS, FORMATS, TOKEN_ANCHORS
from sparse_kv.policies.base import SparsePolicy, checked_policy
from sparse_kv.policies.factory import PREFILLS, SparsePolicyType, create_sparse_policy
from sparse_kv.policies.hybrid import HybridPolicy

SELECTORS = (*ANCHORS, "WINDOW")
# SparseCache's block sizes, at which block anchors and policies are described.
ANCHOR_BLOCK, POLICY_BLOCK = 16, 128


@dataclass
class Setting:
    """One way to store and attend, to be scored."""

    selector: str  # or "dense"
    budget: int | None
    kv_type: str
    options: dict[str, Any] = field(repr=False)  # of the engine, in place of the commands' own

    @property
    def prefills_sparsely(self) -> bool:
        return "policy" in self.options and self.options["policy"]._prefills()

    @property
    def storage(self) -> list[Any] | None:
        """What shapes a document's rows and blocks. None if no other setting's reading can serve."""
        selector = self.options["selector"]
        if "policy" in self.options or selector.get("anchor_type") == "DYNAMIC":
            return None
        return [self.kv_type, self.options.get("quantize"), selector.get("block_size")]

    def under(self, name: str, **options: Any) -> "Setting":
        """The same setting after another way to read."""
        return replace(self, selector=f"{name} + {self.selector}", options=self.options | options)


def _setting(name: str, budget: int | None, kv_type: str, selector: dict[str, Any], **options: Any) -> Setting:
    kv_type = checks.choice("kv_type", kv_type, (*FORMATS, PLAIN_Q4))
    if kv_type == PLAIN_Q4:
        selector = selector | {"key_transform": False}
    own = {"kv_type": kv_type.removesuffix("-PLAIN"), "budget": "dense" if budget is None else budget}
    return Setting(name, budget, kv_type, own | {"selector": selector} | options)


def parse_budget(text: str, length: int) -> int:
    """Parses a number of tokens, a share of the length such as 1/64, or "auto" for the default."""
    if text == "auto":
        return cpu.default_budget(1, length)
    try:
        amount = Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"budget is {text!r}, and needs a number of tokens, a share such as 1/64, or auto") from None
    if 0 < amount < 1:  # a short document's share still holds every selector's sink and window
        return max(round(amount * length), cpu.smallest_budget(ANCHOR_BLOCK, 0))
    return checks.integer("budget", round(amount), 1)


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


def policy_settings(policies: Sequence[str], kv_type: str) -> list[Setting]:
    """Makes a setting of each policy."""
    return [_setting(x, None, kv_type, {"block_size": POLICY_BLOCK}, policy=load_policy(x)) for x in policies]


def prefill_settings(
    prefills: Sequence[str], length: int, device_type: str, kv_type: str, decodings: Sequence[Setting]
) -> list[Setting]:
    """Makes a setting of each prefill policy alone, and one before each of `decodings`."""
    settings = []
    for name in (checks.choice("prefill", name, PREFILLS) for name in prefills):
        policy: Any = create_sparse_policy(PREFILLS[name])
        if length <= policy._min_lengths[device_type]:  # or the document would say nothing about it
            policy.min_length = 0
        reading = HybridPolicy(policy, None)
        settings += [x.under(name, policy=reading) for x in (_setting("dense", None, kv_type, {}), *decodings)]
    return settings


def quantized_settings(quantization: str, kv_type: str, decodings: Sequence[Setting]) -> list[Setting]:
    """Makes a setting of quantized weights alone, and one with each of `decodings`."""
    alone = _setting("dense", None, kv_type, {})
    return [x.under(quantization, quantize=quantization) for x in (alone, *decodings)]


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
    settings = []
    for budget, text in {parse_budget(text, length): text for text in budgets}.items():
        for selector in (checks.choice("selector", name, SELECTORS) for name in selectors):
            for tokens in extends if selector == "SKETCH" else (1,):
                options = _selector_options(selector, budget)
                settings.append(_setting(selector, budget, kv_type, options, extend_tokens=tokens))
                if selector == "SKETCH" and text == "auto":  # which goes on growing with the length
                    settings[-1].options["budget"] = text
    return settings + [_setting("dense", None, checks.choice("format", x, (*FORMATS, PLAIN_Q4)), {}) for x in formats]


def _selector_options(selector: str, budget: int) -> dict[str, Any]:
    if selector == "WINDOW":
        return {"anchor_type": "EXACT", "local_windows_len": max(1, budget - cpu.SINK_TOKENS)}
    if selector in TOKEN_ANCHORS:
        return {"anchor_type": selector}
    # Anchors that are chosen get as many bytes as QUEST's.
    return {"anchor_type": selector, "block_size": ANCHOR_BLOCK, "anchor_num": ANCHOR_COUNTS.get(selector, 2)}
