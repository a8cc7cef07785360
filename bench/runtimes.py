"""ONNX files in other runtimes, with torch's thread count."""

import sys

import numpy as np
import pytest
import torch


def load(variant, path, image):
    """A call that runs the file on `image`, in "ONNX Runtime" or "OpenVINO"."""
    threads, pixels = torch.get_num_threads(), np.ascontiguousarray(image)
    if variant == "ONNX Runtime":
        onnxruntime = pytest.importorskip("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda: session.run(None, {session.get_inputs()[0].name: pixels})
    sys.modules["openvino_telemetry"] = None  # OpenVINO then reports no usage
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    model = pytest.importorskip("openvino").Core().compile_model(path, "CPU", settings)
    return lambda: model(pixels, share_outputs=True)
