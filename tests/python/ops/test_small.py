"""The GPU's kernels for a step's smallest operations, against torch's."""

import pytest
import torch

from reference import close
from sparse_kv.ops import small

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def operands(dtype):
    """Yields pairs of one shape: contiguous, and parts of a joined product's output."""
    for shape in ((1, 1, 5120), (1, 4, 700), (3, 1, 9)):
        joined = 4 * torch.randn(*shape[:2], 2 * shape[2], device="cuda").to(dtype)
        yield joined.chunk(2, -1)
        yield tuple(x.contiguous() for x in joined.chunk(2, -1))


def test_each_operation_has_torch_s_bits(dtype):
    for a, b in operands(dtype):
        for function, (_, count) in small.OPERATIONS.items():
            assert torch.equal(small.elementwise(function, (a, b)[:count]), function(*(a, b)[:count])), function
        order = torch.randperm(a.shape[-1], device="cuda")
        assert torch.equal(small.gather(a, order), a[..., order])


def test_other_operands_are_left_to_torch(dtype):
    x = torch.ones(4, 4, 8, device="cuda", dtype=dtype)
    pairs = (x, 1), (x, x[0]), (x, x.double()), (x.mT, x.mT), (x[:2, :2], x[:2, :2]), (x.cpu(), x.cpu())
    assert not any(small.elementwise(torch.Tensor.add, pair) is not None for pair in pairs)
    assert small.elementwise(torch.Tensor.sub, (x, x)) is None


@pytest.mark.parametrize("columns", [7, 5120])
def test_a_small_product_equals_float64_and_a_lone_token_s(columns, dtype):
    x, weight = (torch.randn(rows, columns, device="cuda").mul(columns**-0.25).to(dtype) for rows in (5, 96))
    close(got := small.linear(x, weight), x.double() @ weight.double().T, 8 * torch.finfo(dtype).eps)
    assert torch.equal(got, torch.stack([small.linear(row, weight) for row in x]))
