"""Image files to tensors and back."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from unitfast.files import replacing

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def read(path: Path) -> tuple[Tensor, Image.Exif]:
    """An upright uint8 RGB image, [3, H, W], and its EXIF data."""
    with Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored)
        exif = (
            picture.getexif() if stored.format != "TIFF" else Image.Exif()
        )  # a TIFF's tags describe its strips
    if picture.mode.startswith("I;16"):  # Pillow's conversion would clip, not scale
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise ValueError("32-bit images have no fixed white level; save it with 8 or 16 bits")
    return torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1), exif


def write(path: Path, image: Tensor, exif: Image.Exif | None = None) -> None:
    """Saves [3, H, W] in 0..1, in the format of the path's suffix."""
    pixels = image.detach().mul(255).round_().to(torch.uint8).permute(1, 2, 0).cpu().numpy()
    lossy = {"quality": 95} if path.suffix.lower() in (".jpeg", ".jpg", ".webp") else {}
    with replacing(path) as partial:
        Image.fromarray(pixels).save(partial, format=None, exif=exif or b"", **lossy)
