"""The VGG-16 features that the perceptual loss compares."""

import os
import pickle
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import vgg16
from torchvision.transforms.functional import normalize

REPOSITORY = "timm/vgg16.tv_in1k"
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
AFTER_POOL_2 = 10
_REMEDY = (
    f"Pass --vgg FILE (in Python, vgg=) with model.safetensors of {REPOSITORY} on Hugging Face, "
    "or torchvision's vgg16 .pth file"
)


def _download() -> Path:
    try:
        return Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    except Exception as error:  # the hub's own errors, and those of its HTTP and storage clients
        raise OSError(f"the VGG-16 weights could not be downloaded ({error}). {_REMEDY}") from error


class VGGFeatures(nn.Module):
    """A low and a high level, the second and fifth pooling layers, of RGB images in 0..1."""

    def __init__(self, weights: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        path = _download() if weights is None else Path(weights).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"the VGG-16 weights {path} do not exist. {_REMEDY}")
        with torch.device("meta"):
            self.features = vgg16().features
        try:
            state = (
                load_file(path)
                if path.suffix == ".safetensors"
                else torch.load(path, "cpu", weights_only=True)
            )
            self.load_state_dict({name: state[name].float() for name in self.state_dict()}, assign=True)
        except (
            SafetensorError,
            pickle.UnpicklingError,
            EOFError,
            LookupError,
            RuntimeError,
            TypeError,
        ) as error:
            raise ValueError(f"{path} holds no VGG-16 weights. {_REMEDY}") from error
        self.requires_grad_(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        low = self.features[:AFTER_POOL_2](normalize(image, IMAGENET_MEAN, IMAGENET_STD))
        return [low, self.features[AFTER_POOL_2:](low)]
