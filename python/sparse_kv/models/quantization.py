"""How a checkpoint says that it is quantized, and whether models/layouts.py can read that."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from sparse_kv.ops.packed import WEIGHT_FORMATS

Settings = Mapping[str, Any]

INSTEAD = "use the model that it was made from, with --quantize (quantization= in LLM)"
MODELOPT_FILE, MODELOPT_BLOCK = "hf_quant_config.json", (128, 128)
MODELOPT_ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"}
COMPRESSED_FORMATS = ("pack-quantized", "float-quantized", "naive-quantized", "mixed-precision")
# The weights of compressed-tensors' preset schemes.
INT4, FP8 = {"num_bits": 4, "type": "int"}, {"num_bits": 8, "type": "float"}
PRESETS: dict[str, Settings] = {
    "W4A16": INT4 | {"group_size": 128},
    "W4A16_ASYM": INT4 | {"group_size": 128, "symmetric": False},
    "FP8": FP8,
    "FP8_DYNAMIC": FP8,
    "FP8_BLOCK": FP8 | {"strategy": "block", "block_structure": [128, 128]},
}
# Settings that leave the meaning of the stored weights as it is.
HARMLESS = " ".join(
    [
        # Which modules are quantized. Their tensors show that.
        "modules_to_not_convert modules_to_convert ignore ignored_layers exclude_modules lm_head quant_block_list",
        "block_name_to_quantize modules_in_block_to_quantize module_name_preceding_first_block to_quant_block_names",
        # How activations and the KV cache are to be rounded. Activations stay as they are, and the cache is ours.
        "activation_scheme kv_cache_scheme kv_cache_quant_algo kv_cache_type",
        # How the codes were chosen.
        "act_group_aware amp batch_size cache_block_outputs damp_auto_increment damp_percent data_type dataset device",
        "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gptaq gptaq_alpha gradient_accumulate_steps",
        "hyb_act iters low_gpu_mem_usage lr minmax_lr model_seqlen mse n_samples nsamples offload_to_disk pack_impl",
        "pad_token_id scale_dtype seqlen tokenizer train_bs true_sequential v2 v2_alpha",
        # Which kernels another library should use.
        "dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse",
        "run_compressed use_cuda_fp16 use_exllama use_optimized_inference",
        # Notes.
        "autoround_version global_compression_ratio meta method model_file_base_name model_name_or_path producer",
        "provider quantization_status",
    ]
).split()
# The settings that this module and the layouts go by.
GPTQ_SETTINGS = "bits group_size sym zero_point desc_act static_groups dynamic pack_dtype is_marlin_format backend"
USED = {
    "gptq": f"{GPTQ_SETTINGS} checkpoint_format format version",
    "awq": f"{GPTQ_SETTINGS} checkpoint_format format version",
    "compressed-tensors": "config_groups format sparsity_config transform_config version",
    "fp8": "fmt weight_block_size scale_fmt expert_dtype",
    "modelopt": "quant_algo quantized_layers config_groups group_size",
    "mxfp4": "",
}


def is_quantized(name: str, config: Any) -> bool:
    """Returns whether a folder's or the hub's checkpoint is quantized, in any format. It reads no weights."""
    return Quantization.of(name, config) is not None


class Quantization:
    """A checkpoint's quantization settings."""

    @classmethod
    def of(cls, name: str, config: Any) -> "Quantization | None":
        """Finds them in the config, in its text config, or in the file in which modelopt keeps them."""
        found = (getattr(x, "quantization_config", None) for x in (config, config.get_text_config(decoder=True)))
        given: Any = next(filter(None, found), None)
        path = None if given else optional_file(name, MODELOPT_FILE)
        try:
            if path:
                given = {"quant_method": "modelopt", **json.loads(Path(path).read_bytes())["quantization"]}
            return cls(given.to_dict() if hasattr(given, "to_dict") else given) if given else None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            where = path or f"the quantization_config of {name}"
            raise ValueError(f"{where} is malformed ({type(error).__name__}: {error}); download it again") from None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.method = _word(settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else ""))
        groups = settings.get("config_groups") or {} if self.method == "compressed-tensors" else {}
        self._schemes: list[Settings] = [
            scheme if isinstance(scheme, Mapping) else {"weights": PRESETS.get(name.upper())}
            for name, scheme in groups.items()
        ]
        self.readable = self._is_readable()  # the layouts can read every weight that these settings describe
        self._name = self._full_name()

    def __str__(self) -> str:
        return self._name

    def _full_name(self) -> str:
        """Returns the format's name, with its variant."""
        if not self.method:
            return "a format that has no quant_method"
        if self.method in ("gptq", "awq"):
            variants = {f"{self.settings.get('bits')}-bit", self._gptq_layout} - {self.method}
        else:
            variants = self._algorithms or {self.settings.get("format", "")}
        return " ".join([self.method, *sorted(map(str, filter(None, variants)))])

    @property
    def unknown(self) -> list[str]:
        """The settings that are on, and might change what the weights mean. Another method's library knows its own."""
        known = {"quant_method", *HARMLESS, *USED.get(self.method, "").split()}
        return [name for name, value in self.settings.items() if value and name not in known and self.method in USED]

    def _is_readable(self) -> bool:
        settings = self.settings
        if self.method in ("gptq", "awq"):
            known = self._gptq_layout in ("gptq", "gptq_v2", "awq", "gemm") and not settings.get("is_marlin_format")
            in_words = _word(settings.get("pack_dtype") or "int32").endswith("int32")
            return known and in_words and all(map(self._is_four_bit_rule, [{}, *self._rules]))
        if self.method == "compressed-tensors":
            known = settings.get("format") in COMPRESSED_FORMATS
            dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
            schemes = bool(self._schemes) and all(_is_int4(x) or _is_fp8(x) for x in self._schemes)
            return known and dense and schemes and len(self._blocks) <= 1 and not settings.get("transform_config")
        if self.method == "fp8":
            codes = "e4m3" in (settings.get("fmt") or "e4m3") and (settings.get("expert_dtype") or "fp8") == "fp8"
            blocks = len(self.block) == 2 and all(isinstance(size, int) and size > 0 for size in self.block)
            return codes and blocks and (settings.get("scale_fmt") or "float") == "float"
        if self.method == "modelopt":
            return bool(self._algorithms) and self._algorithms <= MODELOPT_ALGORITHMS
        return self.method == "mxfp4"

    @property
    def bits(self) -> int:
        """The bits of the narrowest codes, in a checkpoint that is `readable`."""
        return 4 if self.method in ("gptq", "awq", "mxfp4") or any(map(_is_int4, self._schemes)) else 8

    @property
    def block(self) -> tuple[int, ...]:
        """The rows and columns that share a scale, in FP8 weights that have scales by block."""
        return next(iter(self._blocks), None) or tuple(self.settings.get("weight_block_size") or MODELOPT_BLOCK)

    @property
    def group_sizes(self) -> set[int]:
        """The numbers of columns that share a scale, in the 4-bit weights that have scales by group."""
        parts = [self.settings, *self._rules, *(x["weights"] for x in self._schemes)]
        return {size for x in parts if (size := x.get("group_size")) not in (None, -1)}

    @property
    def needs_zero_points(self) -> bool:
        """Whether every 4-bit weight of compressed-tensors must have zero points."""
        return all(x["weights"].get("symmetric") is False for x in self._schemes if _is_int4(x))

    @property
    def needs_order(self) -> bool:
        """Whether every 4-bit weight must say which group each column is in."""
        if self.method == "compressed-tensors":
            return all(x["weights"].get("actorder") in ("group", True) for x in self._schemes if _is_int4(x))
        settings = self.settings
        grouped = settings.get("group_size") not in (None, -1) and not settings.get("static_groups")
        return bool(settings.get("desc_act")) and grouped and not settings.get("dynamic")

    @property
    def _gptq_layout(self) -> str:
        if (backend := _word(self.settings.get("backend"))) == "llm-awq":
            return backend
        given = (self.settings.get(name) for name in ("checkpoint_format", "version", "format"))
        return _word(next(filter(None, given), self.method))

    @property
    def _rules(self) -> list[Settings]:
        """What GPTQ's `dynamic` changes for some of the quantized modules."""
        rules = (self.settings.get("dynamic") or {}).items()
        return [rule for name, rule in rules if isinstance(rule, Mapping) and not name.startswith("-:")]

    @property
    def _algorithms(self) -> set[str]:
        parts = (self.settings.get("quantized_layers") or {}).values() or [self.settings]
        return {x["quant_algo"] for x in parts if x.get("quant_algo")}

    @property
    def _blocks(self) -> set[tuple[int, ...]]:
        return {tuple(block) for x in self._schemes if (block := (x.get("weights") or {}).get("block_structure"))}

    def _is_four_bit_rule(self, rule: Settings) -> bool:
        """Returns whether the modules that a rule of `dynamic` changes are still stored as the others are."""
        own = {"sym": True, **self.settings}
        changed = {name: x for name, x in rule.items() if own.get(name) != x}
        alike = changed.keys() <= {"group_size", "desc_act", *HARMLESS}
        return alike and own.get("bits") == 4 and _whole((own | changed).get("group_size"))


def optional_file(name: str, file: str) -> str | None:
    """Returns the path of a file in a model's folder or repository, or None if it has none."""
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, file, **quietly)  # type: ignore[no-any-return]


def _is_int4(scheme: Settings) -> bool:
    weights = scheme.get("weights") or {}
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    whole = strategy in ("group", "channel") and _whole(weights.get("group_size"))
    return INT4.items() <= weights.items() and whole and not scheme.get("input_activations")


def _is_fp8(scheme: Settings) -> bool:
    weights = scheme.get("weights") or {}
    scaled = weights.get("strategy") in (None, "tensor", "channel", "block") and weights.get("group_size") in (None, -1)
    return FP8.items() <= weights.items() and scaled and weights.get("symmetric") is not False


def _whole(group_size: int | None) -> bool:
    """Returns whether each of our groups of columns lies within one of the checkpoint's."""
    return group_size is None or group_size == -1 or (group_size > 0 and group_size % WEIGHT_FORMATS["Q4_Z"].group == 0)


def _word(value: Any) -> str:
    """Returns a setting that is a string or one of transformers' enumerations, in lower case."""
    return str(getattr(value, "value", value)).lower()
