"""The whole module against the reference in each stock form."""

import pytest
import torch
from limits import INFERENCE_PRODUCTS, TRAINING_PRODUCTS, convolution_of
from runtimes import load
from workloads import TORCH_FORMS, inference, module_and_image, training_step


@pytest.mark.parametrize("variant", ["ours", "limit", *TORCH_FORMS, "ONNX Runtime", "OpenVINO"])
def test_inference(measure, variant, tmp_path):
    module, image = module_and_image(variant, torch.rand(1, 3, 640, 640))
    if variant == "limit":
        work = convolution_of(INFERENCE_PRODUCTS)
    elif variant in ("ONNX Runtime", "OpenVINO"):
        pytest.importorskip("onnxscript")
        torch.onnx.export(module.eval(), (image,), tmp_path / "module.onnx", verbose=False)
        work = load(variant, tmp_path / "module.onnx", image)
    else:
        work = inference(module, image)
    measure("inference 1x3x640x640", work, seconds=3)


@pytest.mark.parametrize("variant", ["ours", "limit", *TORCH_FORMS])
def test_training_step(measure, variant):
    work = (
        convolution_of(4 * TRAINING_PRODUCTS)
        if variant == "limit"
        else training_step(*module_and_image(variant, torch.rand(4, 3, 640, 640)))
    )
    measure("training step 4x3x640x640", work, seconds=8)


@pytest.mark.parametrize("variant", ["ours", *TORCH_FORMS])
def test_saved_memory(record, variant):
    module, image = module_and_image(variant, torch.rand(1, 3, 640, 640))
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = module(image, training=True)
    assert result[0].requires_grad
    record("saved for backward 1x3x640x640, MB", variant, sum(storages.values()) / 1e6)
