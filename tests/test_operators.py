"""The three public operators against the reference."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_all_close, layouts, relaid

from unitfast import ops, reference

image_shapes = st.tuples(st.integers(1, 3), st.just(3), st.integers(1, 20), st.integers(1, 70))


def losses_of(library, enhanced, enhanced2=None, t=None, t2=None):
    return torch.stack(
        list(library.unit_losses(enhanced, enhanced2=enhanced2, t=t, t2=t2, alpha=0.8).values())
    )


OPERATORS = {
    "inversion": lambda library, *inputs: library.koschmieder_inverse(*inputs),
    "depthwise": lambda library, *inputs: library.depthwise_conv(*inputs),
    "losses": losses_of,
}


def inputs_for(name, shape, size=5):
    if name == "depthwise":
        return [torch.randn(shape), torch.randn(shape[-3], 1, size, size)]
    if name == "inversion":
        return [torch.rand(shape), 0.1 + torch.rand(shape)]
    return [2 * torch.rand(shape) - 0.5 for _ in range(4)]


def run(name, library, inputs, layout="contiguous"):
    inputs = [x if x is None else relaid(x, layout).detach().requires_grad_() for x in inputs]
    out = OPERATORS[name](library, *inputs)
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    out.backward(relaid(cotangent, layout) if out.ndim > 2 else cotangent)
    return {"out": out} | {f"gradient {i}": x.grad for i, x in enumerate(inputs) if x is not None}


def compare(name, device, inputs, layout="contiguous", dtype=torch.float64, tolerance=1e-9):
    inputs = [x if x is None else x.to(device, dtype) for x in inputs]
    expected = run(name, reference, [x if x is None else x.cpu().double() for x in inputs])
    assert_all_close(run(name, ops, inputs, layout), expected, tolerance, floor=1e-3)


@pytest.mark.parametrize("name", ["inversion", "losses"])
@given(shape=image_shapes, layout=layouts)
def test_any_shape_and_strides(device, name, shape, layout):
    torch.manual_seed(0)
    compare(name, device, inputs_for(name, shape), layout)


@pytest.mark.many_calls
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 40), st.integers(1, 20), st.integers(1, 40)),
    size=st.sampled_from([1, 3, 5, 7, 9, 11, 13, 15]),
    layout=layouts,
    precision=st.sampled_from([(torch.float64, 1e-9), (torch.float32, 1e-5)]),
)
def test_depthwise_any_shape_and_strides(device, shape, size, layout, precision):
    torch.manual_seed(0)
    compare("depthwise", device, inputs_for("depthwise", shape, size), layout, *precision)


@pytest.mark.parametrize(
    ("shape", "size", "layout"),
    [
        ((2, 16, 7, 11), 9, "channels_last"),
        ((1, 2, 1, 2), 13, "sliced"),
        ((1, 3, 3, 5), 1, "channels_last"),
        ((1, 1, 6, 9), 25, "contiguous"),
    ],
)
def test_depthwise_corner_cases(device, shape, size, layout):
    compare("depthwise", device, inputs_for("depthwise", shape, size), layout)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)], ids=str
)
def test_lower_precisions(device, name, dtype, tolerance):
    compare(name, device, inputs_for(name, (2, 3, 9, 35)), dtype=dtype, tolerance=tolerance)


@pytest.mark.parametrize("name", OPERATORS)
def test_gradcheck(device, name):
    inputs = [x.to(device, torch.float64).requires_grad_() for x in inputs_for(name, (1, 3, 2, 3), 3)]
    interpreted = "TRITON_INTERPRET" in os.environ  # too slow for one call per element
    assert torch.autograd.gradcheck(
        lambda *inputs: OPERATORS[name](ops, *inputs), inputs, fast_mode=interpreted
    )


@pytest.mark.parametrize("name", OPERATORS)
def test_unbatched_and_empty(device, name):
    compare(name, device, inputs_for(name, (3, 5, 6)))
    results = run(name, ops, [x.to(device) for x in inputs_for(name, (0, 3, 5, 6))])
    assert all(not value.any() for value in results.values())


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("which", [0, 1])
def test_one_gradient_alone(device, name, which):
    inputs = [x.to(device) for x in inputs_for(name, (1, 3, 5, 6))]
    gradients = []
    for needed in ([which], range(len(inputs))):
        leaves = [x.clone().requires_grad_(i in needed) for i, x in enumerate(inputs)]
        gradients += torch.autograd.grad(OPERATORS[name](ops, *leaves).sum(), leaves[which])
    assert torch.equal(*gradients)


@pytest.mark.parametrize("present", [(), (1,), (2, 3)])
def test_losses_without_some_inputs(device, present):
    inputs = inputs_for("losses", (2, 3, 5, 6))
    compare("losses", device, [x if i in (0, *present) else None for i, x in enumerate(inputs)])


def test_losses_by_hand(device):
    enhanced = torch.tensor([[[0.0, 2.0]], [[0.5, 0.5]], [[-1.0, 1.0]]], device=device)
    t = torch.ones_like(enhanced)
    losses = ops.unit_losses(enhanced, t=t, t2=t / 2)
    expected = {"loss_t": 0.16, "loss_sp": 2 / 6, "loss_tv": 8 / 3, "loss_cc": (0.25 + 0.25 + 1) / 3}
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(expected)


def test_transmission_broadcasts(device):
    compare("inversion", device, [torch.rand(2, 3, 5, 6), 0.1 + torch.rand(2, 1, 5, 6)])


def test_reflection_repeats_as_in_numpy():
    x = torch.rand(1, 1, 2, 3)
    assert np.array_equal(reference.reflect_pad(x, 6)[0, 0], np.pad(x[0, 0].numpy(), 6, mode="reflect"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.depthwise_conv(x, torch.rand(3, 1, 4, 4)), "K odd"),
        (lambda x: ops.depthwise_conv(x, torch.rand(4, 1, 3, 3)), "3 channels"),
        (lambda x: ops.depthwise_conv(x.long(), torch.rand(3, 1, 3, 3)), "floating point"),
        (lambda x: ops.koschmieder_inverse(x, x[..., :2]), "does not broadcast"),
        (lambda x: ops.koschmieder_inverse(x.permute(0, 2, 3, 1), x), "HWC"),
        (lambda x: ops.unit_losses(x, t=x), "both t and t2"),
        (lambda x: ops.unit_losses(x, enhanced2=x[..., :2]), "enhanced2 must have shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(1, 3, 5, 6))
