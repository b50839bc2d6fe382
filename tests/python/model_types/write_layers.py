"""Has AutoAWQ and GPTQModel pack one small random layer in each of their ways, for test_checkpoints.py.

Those libraries bring many others, so the tests do not depend on them. Where they are installed, run
`python tests/python/model_types/write_layers.py`. Each file has the packed tensors, the weight as the library reads it
back, and the library's own quantization_config.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

FOLDER, SIZE, GROUP = Path(__file__).parents[2] / "data" / "quantized", 64, 32


def layer(symmetric, shuffled=False):
    """A layer that four bits hold exactly, with its scales, zero points and columns' groups."""
    groups = (torch.randperm(SIZE) if shuffled else torch.arange(SIZE)) // GROUP
    scales = torch.randint(8, 32, (SIZE, SIZE // GROUP)) / 1024
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint_like(scales, 5, 11)
    linear = torch.nn.Linear(SIZE, SIZE, bias=False, dtype=torch.float16)
    linear.weight.data.copy_((torch.randint(16, (SIZE, SIZE)) - zeros[:, groups]) * scales[:, groups])
    return linear, scales.half(), zeros, groups.int()


def awq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros, _ = layer(False)
    packed = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T
    assert torch.equal(weight, linear.weight)
    return packed, weight, AwqConfig(q_group_size=GROUP).to_transformers_dict()


def gptq(sym, desc_act, format):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    how = {"bits": 4, "group_size": GROUP, "sym": sym, "desc_act": desc_act}
    config, packed = QuantizeConfig(**how, format=format), TorchLinear(**how, in_features=SIZE, out_features=SIZE)
    linear, *rest = layer(sym, desc_act)
    packed.pack(linear, *rest)
    packed.post_init()
    weight = packed.dequantize_weight().T
    assert torch.equal(weight, linear.weight)
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    return packed, weight, {key: value for key, value in config.to_dict().items() if key != "meta"}


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    layers = {
        "awq": awq(),
        "gptq": gptq(True, False, "gptq"),
        "gptq_reordered": gptq(False, True, "gptq"),
        "gptq_v2": gptq(False, False, "gptq_v2"),
    }
    for name, (packed, weight, settings) in layers.items():
        tensors = {key: x.contiguous() for key, x in (packed.state_dict() | {"weight": weight}).items()}
        save_file(tensors, FOLDER / f"{name}.safetensors", {"settings": json.dumps(settings)})
