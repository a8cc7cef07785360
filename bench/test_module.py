"""The whole module against the reference in each stock form."""

import pytest
import torch
from runtimes import load

import unitfast

TORCH_FORMS = ["eager", "channels-last", "compiled", "compiled channels-last"]
# Multiply-adds that one 640x640 image needs: forward, and for two views forward and backward.
INFERENCE_PRODUCTS = 968e6
TRAINING_PRODUCTS = 5.5 * INFERENCE_PRODUCTS


def build(variant, images):
    torch.manual_seed(0)
    image = torch.rand(images, 3, 640, 640)
    if variant == "ours":
        return unitfast.UnitModule(), image
    module = unitfast.reference.UnitModule(check_range=False)
    if "channels-last" in variant:
        module.to(memory_format=torch.channels_last)
        image = image.contiguous(memory_format=torch.channels_last)
    if "compiled" in variant:
        torch.compiler.reset()
        module.compile(dynamic=False)
    return module, image


def convolution_of(products):
    """That many multiply-adds at the best rate a library reaches: a dense 3x3 convolution in cache."""
    conv = torch.nn.Conv2d(128, 128, 3, bias=False).requires_grad_(False)
    weight = torch._C._nn.mkldnn_reorder_conv2d_weight(conv.weight.to_mkldnn())
    images = products / (48 * 48 * conv.weight.numel())
    x = torch.rand(1, 128, 50, 2 + round(48 * images / round(images))).to_mkldnn()
    return lambda: [torch.conv2d(x, weight) for _ in range(round(images))]


@pytest.mark.parametrize("variant", ["ours", "limit", *TORCH_FORMS, "ONNX Runtime", "OpenVINO"])
def test_inference(measure, variant, tmp_path):
    module, image = build(variant, 1)
    if variant == "limit":
        work = convolution_of(INFERENCE_PRODUCTS)
    elif variant in ("ONNX Runtime", "OpenVINO"):
        pytest.importorskip("onnxscript")
        torch.onnx.export(module.eval(), (image,), tmp_path / "module.onnx", verbose=False)
        work = load(variant, tmp_path / "module.onnx", image)
    else:
        work = torch.no_grad()(lambda: module(image))
    measure("inference 1x3x640x640", work, rounds=100 if variant in ("ours", "limit") else 15)


def training_step(module, image, cotangent):
    module.zero_grad()
    enhanced, losses = module(image, training=True)
    torch.autograd.backward([enhanced, sum(losses.values())], [cotangent, None])


@pytest.mark.parametrize("variant", ["ours", "limit", *TORCH_FORMS])
def test_training_step(measure, variant):
    module, image = build(variant, 4)
    cotangent = torch.randn_like(image) / image.numel()  # stands for a detector's gradient
    work = (
        convolution_of(4 * TRAINING_PRODUCTS)
        if variant == "limit"
        else lambda: training_step(module, image, cotangent)
    )
    measure("training step 4x3x640x640", work, rounds=15 if variant in ("ours", "limit") else 3)


def saved_megabytes(module, image):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = module(image, training=True)
    assert result[0].requires_grad
    return sum(storages.values()) / 1e6


def test_saved_memory(capsys):
    sizes = {variant: saved_megabytes(*build(variant, 1)) for variant in ["ours", *TORCH_FORMS]}
    ours = sizes.pop("ours")
    with capsys.disabled():
        print(f"\nsaved for backward, 1x3x640x640: {ours:.1f} MB")
        for variant, size in sizes.items():
            print(f"  {size / ours:.1f}x less than {variant} ({size:.0f} MB)")
