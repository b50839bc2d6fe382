"""Long-context decoding from a quantized KV cache in host RAM.

Importing the package registers ``attn_implementation="sparse_kv"`` with transformers. Only the names in `_api.py` are
public.
"""

import importlib
import os
import sys
import typing

__version__ = "0.2.0"


def _runs_as_command() -> bool:
    """Whether this process is `sparse-kv` or `python -m sparse_kv`, whose help should not wait seconds for torch."""
    program = "".join(sys.argv[:1])
    return os.path.basename(program) == "sparse-kv" or (program == "-m" and sys.orig_argv[-len(sys.argv)] == __name__)


if typing.TYPE_CHECKING or not _runs_as_command():
    from sparse_kv._api import *  # noqa: F403
    from sparse_kv._api import __all__ as __all__
else:

    def __getattr__(name: str) -> typing.Any:
        """Imports the public names once a user's own module, such as a policy for `eval`, asks for one."""
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("sparse_kv._api"), name)
