"""Detection data sets in YOLO, COCO or VOC form. Reading never writes to them."""

import os
from collections.abc import Sequence
from pathlib import Path

from unitfast.datasets import coco, voc, yolo
from unitfast.datasets.folders import files_under, with_suffix
from unitfast.datasets.records import DetectionData, Sample, Split

__all__ = ["DetectionData", "Sample", "Split", "read"]


def read(source: str | os.PathLike[str], roots: Sequence[Path] = ()) -> DetectionData:
    """Reads a `data.yaml` or a folder. A relative `path:` in the YAML is also sought under `roots`."""
    source = Path(os.path.abspath(Path(source).expanduser()))
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    data = DetectionData(source)
    if source.is_file():
        if not with_suffix([source], yolo.YAML_SUFFIXES):
            raise ValueError(f"{source} is no data.yaml: pass the folder that holds the images and labels")
        yolo.read_yaml(source, data, roots)
    else:
        files = files_under(source)
        if description := yolo.find_yaml(files):
            yolo.read_yaml(description, data, roots)
        elif documents := coco.load(files):
            coco.read(documents, files, data)
        elif with_suffix(files, [".xml"]):
            voc.read(files, data)
        else:
            yolo.read_folder(files, data)
    if not any(split.box_count for split in data.splits.values()):
        raise data.no_label_error(str(source))
    return data
