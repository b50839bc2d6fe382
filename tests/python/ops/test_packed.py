"""Products with packed weights, against gguf's quantizers and float64."""

import copy
import functools

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import reference
from reference import close
from sparse_kv.ops.packed import GGML_BLOCKS, WEIGHT_FORMATS, PackedWeight, from_ggml

CPU = torch.device("cpu")


def check_product(format, rows, columns, tokens, dtype=torch.float32, device=CPU, tolerance=1e-5):
    weight, x = torch.randn(rows, columns) / columns**0.5, torch.randn(1, tokens, columns).to(device, dtype)
    packed, stored = PackedWeight.of(weight, format, dtype, device), reference.stored(weight, format)
    assert torch.equal(packed.unpack().cpu(), stored.to(dtype))
    close(functional.linear(x, packed), x.cpu().double() @ stored.double().T, tolerance)


@pytest.mark.parametrize(
    ("format", "ggml"), [("FP16", "F16"), ("BF16", "BF16"), ("FP32", "F32"), ("Q8_0", "Q8_0"), ("Q4_0", "Q4_0")]
)
def test_the_table_has_ggmls_sizes(format, ggml):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml]]
    assert WEIGHT_FORMATS[format].bytes / WEIGHT_FORMATS[format].block == size / block


@pytest.mark.parametrize("format", ["BF16", "FP16", "Q8_0", "Q4_0"])
def test_every_cpu_kernel_equals_float64(isa, format):
    for tokens in (1, 2, 3, 4, 5, 6, 7, 64, 65, 1030):
        check_product(format, 101, 224, tokens)


@given(st.sampled_from(["BF16", "Q8_0", "Q4_0"]), st.integers(1, 300), st.integers(1, 40), st.integers(0, 140))
def test_any_shape_equals_float64(format, rows, groups, tokens):
    check_product(format, rows, 32 * groups, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3), (torch.float32, 1e-5)])
def test_every_gpu_kernel_equals_float64(format, dtype, tolerance):
    for tokens in (0, 1, 8, 9, 17, 32, 33):
        for rows, columns in ((101, 224), (64, 4736)):
            check_product(format, rows, columns, tokens, dtype, torch.device("cuda"), tolerance)


def fp8_weight(shape, dtype, device):
    """Every finite E4M3 code, under scales that float16 would round. Returns it packed, and as torch reads it."""
    finite = torch.arange(256, dtype=torch.uint8)[torch.arange(256) % 128 != 127]
    codes = finite[torch.randperm(torch.Size(shape).numel()) % len(finite)].view(*shape[:-1], -1, 32)
    scales = (1 + torch.rand(*codes.shape[:-1], 1)) / 150 / shape[-1] ** 0.5
    rows = torch.cat([(256 * scales).view(torch.uint8), codes], -1).flatten(-2)
    values = (codes.view(torch.float8_e4m3fn).float() * scales).flatten(-2)
    return PackedWeight.of_rows(rows.to(device), "FP8", shape[-1], dtype, device), values


def check_fp8_product(rows, columns, counts, dtype=torch.float32, device=CPU, tolerance=1e-5):
    packed, values = fp8_weight((rows, columns), dtype, device)
    assert torch.equal(packed.unpack().cpu(), values.to(dtype))
    assert all(map(torch.equal, packed.chunks(5000), values.to(device, dtype).flatten().split(5000)))
    for x in torch.randn(sum(counts), columns).to(device, dtype).split(counts):
        close(functional.linear(x, packed), x.cpu().double() @ values.double().T, tolerance)


def test_every_cpu_kernel_reads_fp8(isa):
    check_fp8_product(101, 224, [1, 2, 3, 4, 5, 6, 7, 64, 65])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3), (torch.float32, 1e-5)])
def test_every_gpu_kernel_reads_fp8(dtype, tolerance):
    for rows, columns in ((101, 224), (64, 4736)):
        check_fp8_product(rows, columns, [0, 1, 8, 9, 17, 32, 33], dtype, torch.device("cuda"), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gpu_multiplies_each_token_by_its_fp8_expert_with_no_copy(dtype, monkeypatch):
    packed, values = fp8_weight((4, 70, 224), dtype, torch.device("cuda"))
    x, ids = torch.randn(40, 224, 1, device="cuda", dtype=dtype), torch.randint(4, (40,), device="cuda")
    monkeypatch.setattr(PackedWeight, "unpack", None)
    close(torch.bmm(packed[ids], x), values[ids.cpu()].double() @ x.cpu().double(), 0.03)


@pytest.mark.parametrize("format", ["BF16", "Q8_0", "Q4_0"])
def test_a_drafts_tokens_get_the_products_that_they_would_alone(format):
    packed, x = PackedWeight.of(torch.randn(70, 256), format, torch.float32, CPU), torch.randn(64, 256)
    assert torch.equal(functional.linear(x, packed), torch.stack([functional.linear(row, packed) for row in x]))


def test_other_operations_see_the_values_and_cannot_change_them(device):
    weight, bias, ids = torch.randn(3, 70, 64), torch.randn(70).to(device), torch.tensor([[69, 0]]).to(device)
    packed, stored = PackedWeight.of(weight, "Q8_0", torch.float32, device), reference.stored(weight, "Q8_0").to(device)
    assert torch.equal(functional.embedding(ids, packed[1]), stored[1][ids])
    assert torch.equal(copy.deepcopy(packed).transpose(1, 2) * 2, stored.transpose(1, 2) * 2)
    close(functional.linear(stored[0], packed[2], bias), functional.linear(stored[0], stored[2], bias), 1e-4)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        packed.mul_(2)
    with pytest.raises(RuntimeError, match="shapes"):
        functional.linear(stored[0, :, :32], packed[0])


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("columns", [64, 20])
def test_ggmls_floats_keep_their_values(name, columns, device):
    kind = gguf.GGMLQuantizationType[name]
    data = gguf.quantize(torch.randn(2, 5, columns).numpy(), kind)
    weight = from_ggml(name, torch.from_numpy(data).view(torch.uint8), columns, torch.float32, device)
    assert isinstance(weight, PackedWeight) == (device == CPU and columns == 64)
    assert torch.equal((weight * 1).cpu(), torch.from_numpy(gguf.dequantize(data, kind)))


@pytest.mark.parametrize(
    ("name", "size", "columns", "message"),
    [("TQ2_0", 66, 256, "type TQ2_0 is not"), ("Q8_0", 34, 48, "multiple of 32"), ("Q8_0", 34, 64, "rows of 68 bytes")],
)
def test_other_types_and_wrong_sizes_are_refused(name, size, columns, message):
    with pytest.raises(ValueError, match=message):
        from_ggml(name, torch.zeros(4, size, dtype=torch.uint8), columns, torch.float32, CPU)


GGML_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)


@functools.cache
def valid_blocks(name):
    """Random blocks of one of ggml's types, and gguf's values for them. Those are finite, and of all sizes."""
    kind = gguf.GGMLQuantizationType[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = torch.randint(256, (2**19 // block, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with np.errstate(all="ignore"):
        values = torch.from_numpy(gguf.dequantize(data.numpy(), kind))
    finite = values.isfinite().all(1)
    return data[finite], values[finite]


def ggml_weight(name, shape, dtype=torch.float32, device=CPU):
    """A weight of blocks whose values are of like size, with an odd number in a row, and those values in float64."""
    data, values = valid_blocks(name)
    peaks = values.abs().amax(1)
    alike = ((peaks > 0.01) & (peaks < 1)).nonzero()[:, 0]
    picks = alike[torch.randint(len(alike), (*shape[:-1], shape[-1] // values.shape[1] | 1))]
    data, values = data[picks].flatten(-2), values[picks].flatten(-2)
    return from_ggml(name, data, values.shape[-1], dtype, device), values.double()


def whole_bytes(tokens, columns):
    """Tokens that rounding to bytes leaves as they are, with a scale of its own for every 16 columns."""
    codes = torch.randint(-127, 128, (tokens, columns // 16, 16))
    codes.scatter_(2, torch.randint(16, (tokens, columns // 16, 1)), 127)
    return (codes * 2.0 ** torch.randint(-9, -6, (tokens, columns // 16, 1))).flatten(1)


def check_unpacking(name, device):
    data, values = valid_blocks(name)
    count = len(data) // 9 * 9
    weight = from_ggml(name, data[:count].view(count // 9, -1), 9 * values.shape[1], torch.float32, device)
    assert torch.equal(weight.unpack().cpu().view(count, -1), values[:count]), name


def test_all_of_ggmls_types_are_tested():
    assert set(GGML_TYPES) == set(GGML_BLOCKS)


def test_every_cpu_kernel_unpacks_ggmls_types_as_gguf_does(isa):
    for name in GGML_TYPES:
        check_unpacking(name, CPU)


def test_every_cpu_kernel_multiplies_ggmls_types_as_float64_does(isa):
    for name in GGML_TYPES:
        weight, values = ggml_weight(name, (101, 736))
        for x in whole_bytes(72, values.shape[1]).split([1, 6, 65]):
            close(functional.linear(x, weight), x.double() @ values.T, 3e-5)


def test_a_drafts_tokens_get_the_products_that_they_would_alone_in_ggmls_types(isa):
    for name in GGML_TYPES:
        weight, values = ggml_weight(name, (7, 736))
        x = torch.randn(70, values.shape[1])
        assert torch.equal(functional.linear(x, weight), torch.stack([weight.linear(row) for row in x])), name


def test_tokens_lose_less_than_in_q8_0_and_a_nan_stays_in_its_token(isa):
    weight, values = ggml_weight("Q4_K", (50, 768))
    x = torch.randn(20, 768) * torch.randn(768).exp()
    x[1, :64], x[0, 700] = 0, torch.nan
    out, exact = functional.linear(x, weight), x[1:].double() @ values.T
    assert out[0].isnan().all()
    assert (out[1:] - exact).norm() < 0.9 * (reference.stored(x[1:], "Q8_0").double() @ values.T - exact).norm()


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q6_K"])
def test_long_rows_and_many_tokens_in_ggmls_types_equal_float64_on_any_threads(isa, name):
    before = torch.get_num_threads()
    for rows, columns, tokens in ((1, 32, 2), (150, 4400, 5), (70, 256, 400), (5, 256, 0)):
        weight, values = ggml_weight(name, (rows, columns))
        x = whole_bytes(tokens, values.shape[1])
        close(alone := functional.linear(x, weight), x.double() @ values.T, 3e-5)
        try:
            torch.set_num_threads(3)
            assert torch.equal(functional.linear(x, weight), alone)
        finally:
            torch.set_num_threads(before)


@pytest.mark.parametrize("name", GGML_TYPES)
def test_experts_and_embeddings_in_ggmls_types_equal_float64(name, device):
    check_unpacking(name, device)
    weight, values = ggml_weight(name, (3, 37, 2336), torch.bfloat16, device)
    ids, x = torch.tensor([2, 0, 2], device=device), whole_bytes(3, values.shape[-1]).to(device, torch.bfloat16)
    assert torch.equal(functional.embedding(ids, weight[1]).cpu(), values[1, ids.cpu()].bfloat16())
    close(functional.linear(x, weight[1]), x.cpu().double() @ values[1].T, 1e-2)
    if device != CPU:
        close(torch.bmm(weight[ids], x[..., None]), values[ids.cpu()] @ x.cpu().double()[..., None], 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GGML_TYPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3), (torch.float32, 1e-5)])
def test_every_gpu_kernel_multiplies_ggmls_types_as_float64_does(name, dtype, tolerance):
    for shape in ((101, 256), (64, 4864)):
        weight, values = ggml_weight(name, shape, dtype, torch.device("cuda"))
        tokens = torch.randn(100, values.shape[1]) / values.shape[1] ** 0.5
        for x in tokens.to("cuda", dtype).split([0, 1, 8, 9, 17, 32, 33]):
            close(functional.linear(x, weight), x.cpu().double() @ values.T, tolerance)
