"""What the kernel tests share."""

import torch
from hypothesis import strategies

import unitfast

LAYOUTS = ["contiguous", "channels_last", "sliced", "transposed"]
layouts = strategies.sampled_from(LAYOUTS)


def relaid(x, layout):
    """The same values with other strides."""
    if layout == "channels_last":
        return x.movedim(-3, -1).contiguous().movedim(-1, -3)
    if layout == "transposed":
        return x.mT.contiguous().mT
    if layout == "sliced":
        canvas = x.new_full((*x.shape[:-2], x.shape[-2] + 1, 2 * x.shape[-1] + 1), 7)
        return canvas[..., 1:, 1::2].copy_(x)
    return x.contiguous()


def pair(device="cpu", dtype=torch.float64, **settings):
    """A fused module and a float64 CPU reference with the same weights, none at a special value."""
    fused = unitfast.UnitModule(init="official", **settings)
    with torch.no_grad():
        fused.t_head.conv2.conv.weight.mul_(0.2)
        for parameter in fused.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.4 * torch.randn_like(parameter))
    fused.to(device, dtype)
    reference = unitfast.reference.UnitModule(**settings).double()
    reference.load_state_dict(fused.state_dict())
    return fused, reference


def everything(module, image, cotangent=None, image_gradient=True):
    """Every output of a training call and every gradient, by name."""
    weight = next(module.parameters())
    image = image.to(weight.device, weight.dtype if image.is_floating_point() else None)
    image = image.detach().requires_grad_(image_gradient and image.is_floating_point())
    if cotangent is None:
        cotangent = torch.randn(image.shape, generator=torch.Generator().manual_seed(1))
    module.zero_grad()
    enhanced, losses, t, light = module.loss(image, show=True)
    outputs = [enhanced, sum(losses.values(), light.square().sum() + t.square().sum() / 10)]
    torch.autograd.backward(outputs, [cotangent.to(enhanced), None])
    results = {"enhanced": enhanced, "t": t, "light": light, **losses}
    if image.requires_grad:
        results["image"] = image.grad
    return results | {name: parameter.grad for name, parameter in module.named_parameters()}


def error(actual, expected, floor=1e-12):
    """Relative L2 distance."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=floor)).item()


def assert_all_close(actual, expected, tolerance=1e-9, floor=1e-12):
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], expected[name], floor) for name in expected}
    assert not {name: value for name, value in errors.items() if not value <= tolerance}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(actual[name], expected[name])]


def poisoned(shape, dtype, device):
    return torch.full(shape, float("nan") if dtype.is_floating_point else -1, dtype=dtype, device=device)
