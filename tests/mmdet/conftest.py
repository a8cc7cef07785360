"""These tests run in the environment that .ci/mmdet builds, and are left uncollected elsewhere."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

CLASSES = ("holothurian", "echinus", "scallop", "starfish")

# Not "mmdet": where the library is absent, this folder answers to that name.
if find_spec("mmengine"):
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples" / "mmdet"))
    import launch

    launch.register_types()
else:
    collect_ignore_glob = ["*.py"]


def write_labels(root, split, images, annotations):
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES, 1)]
    (root / "annotations").mkdir(exist_ok=True)
    (root / "annotations" / f"instances_{split}.json").write_text(
        json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})
    )


@pytest.fixture(scope="session")
def drawn_duo(tmp_path_factory):
    """Two drawn pictures in DUO's layout, in a folder whose name would break careless quoting."""
    root = tmp_path_factory.mktemp("data") / 'Bob\'s "DUO", v=2'
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        (root / "images" / split).mkdir(parents=True)
        images, annotations = [], []
        for index, height in enumerate((90, 120)):
            pixels = random.normal((40, 140, 110), 12, (height, 160, 3))
            for label, (x, y, w, h) in enumerate([(10, 20, 50, 40), (80, 15, 60, 65)], 1 + 2 * index):
                pixels[y : y + h, x : x + w] *= 0.2 * label
                annotations.append(
                    {"id": label, "image_id": index, "category_id": label, "bbox": [x, y, w, h]}
                    | {"area": w * h, "iscrowd": 0}
                )
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"images/{split}/{index}.png")
            images.append({"id": index, "file_name": f"{index}.png", "width": 160, "height": height})
        write_labels(root, split, images, annotations)
    return root


@pytest.fixture(scope="session")
def uodd_as_duo(shared, tmp_path_factory):
    """A few of UODD's photos and their labels, in DUO's layout."""
    uodd, root = shared("data/uodd"), tmp_path_factory.mktemp("uodd")
    for source, split, count in (("train", "train", 8), ("val", "test", 4)):
        labels = json.loads((uodd / "annotations" / f"instances_{source}.json").read_text())
        images = labels["images"][:count]
        (root / "images" / split).mkdir(parents=True)
        for image in images:
            shutil.copy(uodd / "images" / source / image["file_name"], root / "images" / split)
        ids = {image["id"] for image in images}
        write_labels(root, split, images, [box for box in labels["annotations"] if box["image_id"] in ids])
    return root
