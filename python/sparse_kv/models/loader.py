"""Loading a transformers model with our attention."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.distributed import DistributedConfig
from transformers.quantizers import AutoHfQuantizer

from sparse_kv.core import memory
from sparse_kv.core.native import cpu
from sparse_kv.core.options import FORMAT_OF
from sparse_kv.models import checkpoints, completeness, mapped
from sparse_kv.models.embeddings import move_tables_to_host
from sparse_kv.models.gguf.file import GgufFile
from sparse_kv.models.gguf.locate import is_gguf
from sparse_kv.models.gguf.tokenizer import read_generation_config
from sparse_kv.models.gguf.weights import Weights
from sparse_kv.models.hook import NAME
from sparse_kv.models.linear_attention import ReferenceKernels
from sparse_kv.models.packing import Packer, choose_experts, warn_if_small
from sparse_kv.models.probe import run_trial
from sparse_kv.models.quantization import INSTEAD, Quantization
from sparse_kv.models.spec import ModelSpec, refusal

BYTES: dict[str | None, float] = {"int8": 34 / 32, "int4": 18 / 32}  # of a quantized weight
SMALLER_FILE = "choose a file of a smaller type, or a smaller model"
CONVERSION_FAILED = "automatic conversion of the weights"  # in transformers' error, which names no tensor


def auto_class(config: Any) -> Any:
    """Returns the class that loads a config's model. A multimodal one with no class for its text loads whole."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    ):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise refusal(config.model_type, "transformers has no class that generates text with it")


def load_model(
    name: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype | str | None,
    *,
    quantization: str | None = None,
    long_rope: bool = False,
    dummy: bool = False,
    ranks: int = 1,
) -> Any:
    """Loads the weights in a folder, in a GGUF file or on the hub, or with `dummy` random ones.

    A `dtype` of None is the model's own, and so is "auto" on a GPU. On a CPU "auto" is float32, in which most multiply
    many times faster, and the matrices stay as the checkpoint has them. With `long_rope`, LongRoPE's long table serves
    every position.
    """
    config = copy.deepcopy(config)
    if long_rope:
        rope = config.get_text_config(decoder=True).rope_parameters
        rope["short_factor"] = rope["long_factor"]
    from_gguf = is_gguf(name) and not dummy
    published = None if dummy or from_gguf else Quantization.of(name, config)
    own = published is not None and _is_read_here(name, published, quantization, ranks)
    try:
        if from_gguf:
            model = _load_gguf(name, config, device, dtype, quantization, ranks)
        elif ranks > 1:
            dtype = torch.float32 if device.type == "cpu" and dtype == "auto" else dtype
            with _as_accelerator(device):
                model = _load(name, config, device, dtype, published, None, ranks)
        else:
            model = _load_whole(name, config, device, dtype, quantization, dummy, published, own)
    except torch.OutOfMemoryError:
        remedy = SMALLER_FILE if from_gguf else _remedy(published, quantization)
        raise memory.GpuMemoryError(f"{name} does not fit the GPU; {remedy}") from None
    except SafetensorError as error:
        raise OSError(f"{name} has a damaged file of weights ({error}); download it again") from None
    mapped.copy_from_files(model)
    if device.type == "cuda" and ranks == 1:
        with torch.cuda.device(device):
            move_tables_to_host(model)
            torch.cuda.empty_cache()
    _choose_kernels(model, config)
    return model


def _choose_kernels(model: Any, config: Any) -> None:
    """Applies the one pass without which a model may not run at all."""
    if (kernels := ReferenceKernels(model, ModelSpec.of(config))).applies():
        kernels.apply()


def _is_read_here(name: str, published: Quantization, quantization: str | None, ranks: int) -> bool:
    """Returns whether our layouts read a quantized checkpoint, and not transformers. Refuses one that neither can."""
    if published.unknown:
        settings = ", ".join(published.unknown)
        raise ValueError(
            f"{name} is quantized with {published} and {settings}, which sparse_kv cannot apply; {INSTEAD}"
        )
    method = {**published.settings, "quant_method": published.method}
    supported = AutoHfQuantizer.supports_quant_method(method) if not published.readable or ranks > 1 else False
    if not (published.readable or supported):
        raise ValueError(f"{name} is quantized with {published}, which sparse_kv cannot read; {INSTEAD}")
    if quantization is not None:
        raise ValueError(f"quantization is {quantization!r}, and {name} is quantized already; leave it out")
    if ranks > 1 and published.readable and (published.bits == 4 or not supported):
        raise ValueError(f"tensor_parallel_size is {ranks}, and {name} needs 1, since it is quantized with {published}")
    return not supported


def _load_whole(
    name: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype | str | None,
    quantization: str | None,
    dummy: bool,
    published: Quantization | None,
    own: bool,
) -> Any:
    widens = device.type == "cpu" and (dtype == "auto" or (dtype is None and quantization is not None))
    dtype = torch.float32 if widens else dtype if isinstance(dtype, torch.dtype) else None
    if published is not None and not own:
        return _load_by_library(name, config, device, [dtype, None] if widens else [dtype], published)
    parts = config, config.get_text_config(decoder=True)
    if (stored := next((x.dtype for x in parts if x.dtype in FORMAT_OF), None)) is None:  # as in gpt-oss's config
        stored = torch.bfloat16 if published else torch.float32 if dummy else checkpoints.matrix_dtype(name)
    packs = quantization is not None or (widens and stored.itemsize == 2)
    # Where we convert nothing, transformers finds the model's own dtype, in any kind of file.
    asked, dtype = dtype or (stored if packs or published else None), dtype or stored
    for part in parts:
        vars(part).pop("quantization_config", None)
    if device.type == "cpu":
        each = published.bits * 9 / 64 if published else BYTES.get(quantization, (stored if packs else dtype).itemsize)
        _check_memory(name, each * _empty(config).num_parameters(), _remedy(published, quantization))
    weights = checkpoints.state_dict(name, published, _empty(config), dtype, device) if published else None

    def load(where: torch.device) -> Any:
        if not dummy:
            return _load(name, config, where, asked, published, weights)
        with device:
            return auto_class(config).from_config(config, dtype=dtype, attn_implementation=NAME).eval()

    if not packs:
        choose_experts(model := load(device))
        return model
    packer = Packer(stored, dtype, device, quantization)
    with packer.loading(any(getattr(x, "tie_word_embeddings", False) for x in parts)):
        model = load(torch.device("cpu"))
    packer.finish(model)
    if quantization == "int4":
        warn_if_small(model)
    return model


def _load_gguf(
    name: str, config: Any, device: torch.device, dtype: torch.dtype | str | None, quantization: str | None, ranks: int
) -> Any:
    """Loads a GGUF file. It names no dtype to compute in, so that is float32 on a CPU and bfloat16 on a GPU."""
    if quantization is not None:
        raise ValueError(f"quantization is {quantization!r}, and {name} keeps its GGUF types; leave it out")
    if ranks > 1:
        raise ValueError(f"tensor_parallel_size is {ranks}, and {name} needs 1, since it is a GGUF file")
    if not isinstance(dtype, torch.dtype):
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    file = GgufFile(name)
    with file.parsing():
        empty = _empty(config)
    weights = Weights(file, empty, dtype, device)
    if device.type == "cpu":
        _check_memory(name, weights.size, SMALLER_FILE)
    how = _arguments(device, dtype)
    model, report = type(empty).from_pretrained(None, config=config, state_dict=weights.state_dict(), **how)
    if cause := completeness.faults(report["missing_keys"], report["unexpected_keys"], report["mismatched_keys"]):
        raise ValueError(f"transformers {transformers.__version__} cannot load {name}: {cause}; upgrade it")
    model.generation_config = read_generation_config(file)
    choose_experts(model)
    return model.eval()


def _check_memory(name: str, size: float, remedy: str) -> None:
    """Refuses weights of more bytes than are free, for which the system would kill the process."""
    if size > (free := cpu.available_memory()):
        raise MemoryError(
            f"{name} needs {size / 1e9:.1f} GB for its weights, and {free / 1e9:.1f} GB are free; {remedy}"
        )


def _load_by_library(
    name: str, config: Any, device: torch.device, dtypes: list[torch.dtype | None], published: Quantization
) -> Any:
    """Loads in the first of these dtypes in which a token runs. Some libraries unpack only to the checkpoint's own."""
    for dtype in dtypes:
        model = _load(name, config, device, dtype, published)
        _choose_kernels(model, config)
        try:
            run_trial(model, ModelSpec.of(config), 1)
            return model
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ImportError) as error:
            cause = f"run it in {str(model.dtype).removeprefix('torch.')} ({_one_line(error)})"
        del model
    raise _library_refusal(name, published, cause)


def _library_refusal(name: str, published: Quantization, action: str) -> ValueError:
    return ValueError(
        f"{name} is quantized with {published}, and transformers cannot {action}; mend that, or {INSTEAD}"
    )


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")


def _remedy(published: Quantization | None, quantization: str | None) -> str:
    if quantization == "int4" or published is not None:
        return "choose a smaller model"
    return f"try --quantize {'int4' if quantization else 'int8 or int4'} (quantization= in LLM)"


def _empty(config: Any) -> Any:
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config))


def _arguments(device: torch.device, dtype: torch.dtype | str | None, ranks: int = 1) -> dict[str, Any]:
    """Returns the keywords for `from_pretrained`."""
    how: dict[str, Any] = {"dtype": dtype or "auto", "attn_implementation": NAME}
    how |= {"output_loading_info": True, "ignore_mismatched_sizes": True}  # so that the report names them
    if ranks > 1:
        how["distributed_config"] = DistributedConfig(tp_size=ranks)
    elif device.type == "cuda":
        how["device_map"] = {"": device}
    return how


def _load(
    name: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype | str | None,
    published: Quantization | None,
    weights: dict[str, Any] | None = None,
    ranks: int = 1,
) -> Any:
    """Has transformers load a checkpoint, or these weights of it, and refuses a model that is not the checkpoint's."""
    how = _arguments(device, dtype, ranks)
    try:
        if weights is None:
            model, report = auto_class(config).from_pretrained(name, config=config, **how)
        else:  # only a model's own class takes them, and a multimodal checkpoint's text model has its own config
            empty = _empty(config)
            own = config if isinstance(config, type(empty.config)) else config.get_text_config()
            model, report = type(empty).from_pretrained(None, config=own, state_dict=weights, **how)
            with contextlib.suppress(OSError):
                model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    except (torch.OutOfMemoryError, MemoryError, OSError, SafetensorError):
        raise
    except Exception as error:
        if CONVERSION_FAILED in str(error):
            raise completeness.refusal(name, published) from error
        if published is None or weights is not None:
            raise
        raise _library_refusal(name, published, f"load it ({_one_line(error)})") from error
    completeness.check_complete(name, config, published, report)
    completeness.check_adapter(name, model)
    return model.eval()


@contextlib.contextmanager
def _as_accelerator(device: torch.device) -> Iterator[None]:
    """Makes transformers shard onto this kind of device. It has no argument for the CPU."""
    original = torch._C._get_accelerator
    torch._C._get_accelerator = lambda check=False: torch.device(device.type)  # type: ignore[assignment]
    try:
        yield
    finally:
        torch._C._get_accelerator = original
