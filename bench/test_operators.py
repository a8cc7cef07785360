"""Each public operator, forward plus backward, against the reference in each stock form."""

import pytest
import torch

from unitfast import ops, reference

VARIANTS = ["ours", "eager", "channels-last", "compiled", "compiled channels-last"]
IMAGES = (4, 3, 640, 640)


def forward_and_backward(variant, name, inputs, call=lambda operator, *inputs: operator(*inputs)):
    operator = getattr(ops if variant == "ours" else reference, name)
    if "compiled" in variant:
        torch.compiler.reset()
        operator = torch.compile(operator, dynamic=False)
    if "channels-last" in variant:
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    inputs = [x.requires_grad_() for x in inputs]
    cotangent = torch.randn_like(call(operator, *inputs))
    return lambda: torch.autograd.grad(call(operator, *inputs), inputs, cotangent)


def traffic_of(reads, writes):
    """Reads and writes that many image batches once each, with next to no arithmetic."""
    sources, targets = torch.rand(reads, *IMAGES), torch.rand(writes, *IMAGES)

    def work():
        targets.copy_(sources[:writes])
        sources[writes:].sum()

    return work


@pytest.mark.parametrize("variant", [*VARIANTS, "limit"])
def test_inversion(measure, variant):
    inputs = [torch.rand(IMAGES), 0.1 + torch.rand(IMAGES)]
    work = (
        traffic_of(5, 3)
        if variant == "limit"
        else forward_and_backward(variant, "koschmieder_inverse", inputs)
    )
    measure("inversion 4x3x640x640", work, rounds=30)


@pytest.mark.parametrize("variant", [*VARIANTS, "limit"])
def test_losses(measure, variant):
    def total(operator, enhanced, enhanced2, t, t2):
        return sum(operator(enhanced, enhanced2=enhanced2, t=t, t2=t2).values())

    inputs = [1.4 * torch.rand(IMAGES) - 0.2 for _ in range(4)]
    work = (
        traffic_of(8, 4)
        if variant == "limit"
        else forward_and_backward(variant, "unit_losses", inputs, total)
    )
    measure("losses 4x3x640x640", work, rounds=20)


@pytest.mark.parametrize("variant", VARIANTS)
def test_depthwise(measure, variant):
    inputs = [torch.randn(4, 32, 160, 160), torch.randn(32, 1, 9, 9)]
    measure("depthwise 9x9 4x32x160x160", forward_and_backward(variant, "depthwise_conv", inputs), rounds=15)
