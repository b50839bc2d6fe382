"""Recording a CPU pass's operations, to run them again on the same tensors. It is to a CPU what a CUDA graph is."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparse_kv.core import native

Tensor = torch.Tensor
aten = torch.ops.aten
# Ways to read a tensor's values that torch's dispatcher does not see.
READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
ALLOCATORS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
# NumPy gives these the same bits as torch, with far less code to fetch after the weights have flushed the caches.
UFUNCS = {aten.add.Tensor: np.add, aten.mul.Tensor: np.multiply}
MAX_UFUNC_VALUES = 32768  # torch would share more among its threads


class Recording(TorchDispatchMode):
    """The torch operations and native calls of one pass. Every tensor stays where it is, so views need no repeating."""

    def __init__(self) -> None:
        super().__init__()
        self.obstacle: str | None = None  # what a replay would get wrong
        self._steps: list[Callable[[], Any]] = []
        self._held: list[Any] = []  # native calls know tensors only by address
        self._threads = [0, 0]  # what every native call is given, and a replay sets
        self._paused = False

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Records what runs in this block, which takes effect as usual."""
        with self, _Readers(self), native.listening(self._add_native):
            yield

    def live(self, function: Callable[[Tensor | None], Tensor]) -> Tensor:
        """Calls a function whose Python must run in every replay. Its results must keep their shape.

        A replay gives it the tensor that its result belongs in. It may fill and return that one, or return another.
        """
        with self._pausing():
            out = function(None).clone(memory_format=torch.contiguous_format)
        self._steps.append(lambda: (result := function(out)) is out or out.copy_(result))
        return out

    def replay(self) -> None:
        self._threads[:] = native.torch_threads()
        with np.errstate(all="ignore"):  # as torch does
            for step in self._steps:
                step()

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _add_native(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        if not self._paused:
            self._steps.append(functools.partial(function, self._threads, *args))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self._pausing():
            result = operation(*args, **kwargs)
        if self._paused or self.obstacle:
            return result
        inputs, outputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)], tree_leaves(result)
        if not _repeatable(operation, inputs, outputs):
            self.obstacle = str(operation)
            return result
        self._held += [*inputs, *outputs]
        call, given = functools.partial(operation, *args, **kwargs), {x.untyped_storage().data_ptr() for x in inputs}
        if operation is aten.lift_fresh.default:  # a constant from Python, which a later step may write to
            self._steps.append(functools.partial(result.copy_, result.clone()))
        elif operation._schema.is_mutable:
            self._steps.append(call)
        elif operation.overloadpacket in ALLOCATORS or all(x.untyped_storage().data_ptr() in given for x in outputs):
            pass
        elif operation in UFUNCS and not kwargs and _suits_numpy(args, result):
            with self._pausing():
                arrays = [x.detach().numpy() if isinstance(x, Tensor) else np.float32(x) for x in (*args, result)]
            self._steps.append(functools.partial(UFUNCS[operation], *arrays))
        elif isinstance(result, Tensor):
            self._steps.append(lambda: result.copy_(call()))
        else:
            self._steps.append(lambda: torch._foreach_copy_(outputs, list(call())))
        return result


def _repeatable(operation: Any, inputs: list[Tensor], outputs: list[Any]) -> bool:
    """Returns whether an operation fills plain tensors, whose shapes do not depend on any values."""
    plain = all(type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided for x in (*inputs, *outputs))
    if not plain or torch.Tag.inplace_view in operation.tags or (operation._schema.is_mutable and len(outputs) != 1):
        return False
    if operation is aten.index.Tensor:
        return all(x.dtype in (torch.int32, torch.int64) for x in inputs[1:])
    return torch.Tag.dynamic_output_shape not in operation.tags


def _suits_numpy(operands: Any, result: Tensor) -> bool:
    """Returns whether an operation has a small result, and all its tensors are float32."""
    tensors = [x for x in (*operands, result) if isinstance(x, Tensor)]
    return result.numel() <= MAX_UFUNC_VALUES and all(x.dtype == torch.float32 for x in tensors)


class _Readers(TorchFunctionMode):
    """Tells a recording when Python reads a tensor's values without an operation."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.tensor reads the tensors in a list, unseen too.
        copies = function in (torch.tensor, torch.as_tensor) and any(isinstance(x, Tensor) for x in tree_leaves(args))
        if (function in READERS or copies) and not self._recording._paused:
            self._recording.obstacle = function.__name__
        return function(*args, **kwargs or {})
