"""Any data set as ultralytics wants it: a folder of links to the images, with checked labels.

Pointed at the user's own folder, ultralytics would rewrite JPEG files that it finds damaged, leave
caches there, and drop a whole image for one box past its edge.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import yaml
from ultralytics.utils import DATASETS_DIR, LOGGER, USER_CONFIG_DIR

from unitfast import datasets
from unitfast.datasets.records import UNSPLIT
from unitfast.datasets.yolo import YAML_SUFFIXES

STAGED = USER_CONFIG_DIR.resolve() / "unitfast-datasets"


def _label_text(sample: datasets.Sample) -> str:
    corners = sample.boxes.reshape(-1, 2, 2) / sample.size
    boxes = np.hstack([corners.mean(1), corners[:, 1] - corners[:, 0]])
    return "".join(
        f"{number} {' '.join(f'{value:.8f}' for value in box)}\n"
        for number, box in zip(sample.classes, boxes, strict=True)
    )


def _stage(splits: Mapping[str, datasets.Split], description: dict[str, Any]) -> Path:
    """The folder is named by its content, so that an edited label is never read from an old copy."""
    entries = []
    for name, split in splits.items():
        stems: Counter[str] = Counter()
        for sample in split.samples:
            stems[sample.image.stem] += 1  # namesakes go into numbered folders
            place = Path(name, str(stems[sample.image.stem]), sample.image.name)
            entries.append((place, sample.image, sample.image.stat().st_mtime_ns, _label_text(sample)))
    description = {"train": None, "val": None} | {name: f"images/{name}" for name in splits} | description
    folder = STAGED / hashlib.sha256(repr((description, entries)).encode()).hexdigest()[:16]
    if not folder.exists():
        STAGED.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=STAGED) as scratch:
            partial = Path(scratch, "partial")
            for place, image, _, text in entries:
                link, label = partial / "images" / place, partial / "labels" / place.with_suffix(".txt")
                for path in (link, label):
                    path.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(image)
                label.write_text(text)
            (partial / "data.yaml").write_text(yaml.safe_dump(description, sort_keys=False))
            try:
                partial.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process staged the same data meanwhile
                    raise
    return folder / "data.yaml"


def prepare_data(
    source: str | os.PathLike[str],
    *,
    training: bool = False,
    split: str = "val",
    holdout: float | None = None,
    names: Sequence[str] | None = None,
) -> str:
    """A data.yaml for ultralytics, from a data.yaml or a folder in YOLO, COCO or VOC form.

    Args:
        training: Require a training and a validation split.
        split: The split that will be scored.
        holdout: Validate on this last share of the training images.
        names: Number the classes as in this list, a trained model's.
    """
    path = Path(source).expanduser()
    is_yaml = path.suffix.lower() in YAML_SUFFIXES
    if holdout is None and not path.is_dir():
        named = is_yaml and not path.exists() and path.name == str(source)
        if named or "://" in str(source) or path.suffix.lower() in (".ndjson", ".zip", ".tar", ".gz"):
            return str(source)  # ultralytics fetches or unpacks its own copy of these, such as coco8.yaml
    if is_yaml and STAGED in path.parents:  # from a checkpoint: read the user's files as they are now
        origin = yaml.safe_load(path.read_bytes())
        path, holdout = origin["source"], holdout or origin["holdout"]

    data = datasets.read(path, roots=[DATASETS_DIR])
    data = data if holdout is None else data.held_out(holdout)
    data = data if names is None else data.with_classes(names)
    LOGGER.info(data.report())
    splits = {name: part for name, part in data.splits.items() if name != UNSPLIT}
    if training:
        splits["train"] = data.for_training()[0]
    stand_in = data.validation_split() or UNSPLIT
    if "val" not in splits and stand_in in data.splits:
        LOGGER.info(f"There is no val split, so '{stand_in}' serves as val")
        splits["val"] = data.splits[stand_in]
    if split not in splits:
        raise ValueError(f"{data.source} has no {split} split: add one, or pass split={next(iter(splits))}")
    if not splits[split].box_count:
        raise data.no_label_error(f"the {split} split")
    return str(_stage(splits, {"names": data.names, "source": str(data.source), "holdout": holdout}))
