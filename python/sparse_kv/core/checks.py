"""Checks on users' arguments. Each error names the argument, what it got and what it needs."""

import math
import numbers
import operator
import os
from collections.abc import Collection, Sequence
from typing import Any

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INT32 = (torch.int32,)
MAX_TOKENS = 1 << 30
CPU = torch.device("cpu")


def integer(name: str, value: Any, low: int = 0, high: int = MAX_TOKENS) -> int:
    """Checks for an int, or a tensor of one, within [low, high]."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, and needs an integer") from None
    if not low <= number <= high:
        raise ValueError(f"{name} is {number}, and needs {low} to {high}")
    return number


def number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """Checks for a finite number within [low, high], or with `above` within (low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, and needs a number")
    real = float(value)
    if not (math.isfinite(real) and low <= real <= high) or (above and real == low):
        limit = f"at most {high:g}" if math.isfinite(high) else "finite"
        raise ValueError(f"{name} is {value}, and needs to be {'above' if above else 'at least'} {low} and {limit}")
    return real


def positive(name: str, value: Any, high: float = math.inf) -> float:
    return number(name, value, 0, high, above=True)


def count_or(name: str, value: Any, words: tuple[str, ...], high: int = MAX_TOKENS) -> int | str:
    """Checks for a number of tokens, also as text, or for one of these words."""
    if not isinstance(value, str) or value.isdecimal():
        return integer(name, int(value) if isinstance(value, str) else value, 1, high)
    if value not in words:
        *others, last = "a number of tokens", *words
        raise ValueError(f"{name} is {value!r}, and needs {', '.join(others)} or {last}")
    return value


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} is {value!r}, and needs True or False")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Checks for one of the upper-case `choices`, given in any case, and returns it in upper case."""
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}, and needs a string: one of {', '.join(choices)}")
    if value.upper() not in choices:
        raise ValueError(f"{name} is {value!r}, and needs one of {', '.join(choices)}")
    return value.upper()


def lower_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Checks for one of the lower-case `choices`, given in any case or as torch's dtype of that name."""
    given = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
    return choice(name, given, [each.upper() for each in choices]).lower()


def quantization(name: str, value: Any) -> str:
    """Checks for a quantization of weights, given in any case, and returns it in lower case."""
    return lower_choice(name, value, ("int8", "int4"))


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{name} is a {type(value).__name__}, and needs a path")
    if not (text := os.fsdecode(value)) or "\0" in text:
        raise ValueError(f"{name} is {text!r}, and needs a path")
    return text


def tensor(
    name: str,
    value: Any,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = CPU,
    *,
    written: bool = False,
) -> torch.Tensor:
    """Checks for a dense tensor. None stands for any size in `shape`, and for any device."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        raise TypeError(f"{name} is a {type(value).__name__}, and needs a dense tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}, and needs {' or '.join(map(str, dtypes))}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, and needs to be on {device}")
    if value.dim() != len(shape) or any(want not in (None, got) for want, got in zip(shape, value.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(value.shape)}, and needs [{wanted}]")
    if written and any(size > 1 and step == 0 for size, step in zip(value.shape, value.stride(), strict=True)):
        raise ValueError(f"{name} is an expanded tensor, and needs its own memory for every element")
    return value


def device(name: str, value: Any) -> torch.device:
    """Checks for the CPU or a CUDA device that exists, and returns the device with its index."""
    try:
        parsed = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is {value!r}, and needs 'cpu' or a CUDA device")
    if parsed.type == "cpu":
        return CPU
    if (parsed.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"{name} is '{parsed}', and torch finds {torch.cuda.device_count()} CUDA devices")
    return parsed if parsed.index is not None else torch.device("cuda", torch.cuda.current_device())
