"""COCO JSON files, with their images anywhere in the folder."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from unitfast.datasets.folders import closest_image, split_of, with_suffix, written_path
from unitfast.datasets.records import MISSING_IMAGES, UNREADABLE_LABELS, UNSPLIT, DetectionData, Row

Documents = dict[Path, dict[str, Any]]


def load(files: list[Path]) -> Documents:
    documents = {}
    for path in with_suffix(files, [".json"]):
        if path.name.startswith(("captions", "person_keypoints")):
            continue
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
            documents[path] = content
    return documents


def _classes(document: dict[str, Any]) -> dict[int, str]:
    """Without the placeholders: Roboflow's unused parent category, and an unused background."""
    categories = sorted(document["categories"], key=lambda category: int(category["id"]))
    if any(category["name"] in (None, "") for category in categories):
        raise ValueError("a category has an empty name")
    used = {int(annotation["category_id"]) for annotation in document["annotations"]}

    def is_placeholder(category: dict[str, Any]) -> bool:
        name = str(category["name"])
        is_parent = category.get("supercategory") != name and any(
            other.get("supercategory") == name for other in categories
        )
        return int(category["id"]) not in used and (is_parent or name.strip("_").lower() == "background")

    return {int(item["id"]): str(item["name"]).strip() for item in categories if not is_placeholder(item)}


def _rows(annotations: list[dict[str, Any]], classes: dict[int, int]) -> list[Row]:
    rows = []
    for annotation in annotations:
        if int(annotation["category_id"]) not in classes:
            raise ValueError(f"category {annotation['category_id']} is not among the categories")
        left, top, width, height = map(float, annotation.get("bbox") or ())
        rows.append((classes[int(annotation["category_id"])], left, top, left + width, top + height))
    return rows


class _Reader:
    def __init__(self, files: list[Path], data: DetectionData) -> None:
        self.data = data
        self.images: dict[str, list[Path]] = defaultdict(list)
        for image in with_suffix(files):
            self.images[image.name].append(image)
        self.listed: dict[str, set[str]] = defaultdict(set)  # split: file names
        self.described_by: dict[tuple[str, Path], Path] = {}

    def survey(self, path: Path, document: dict[str, Any]) -> None:
        """Files may number their categories differently, so classes are merged by name."""
        self.data.names = list(dict.fromkeys([*self.data.names, *_classes(document).values()]))
        names = (written_path(entry["file_name"]).name for entry in document["images"])
        self.listed[split_of(path, self.data.source)].update(names)

    def _find(self, path: Path, split: str, stated: Path) -> Path | None:
        def may_belong(image: Path) -> bool:  # DUO has a 1.jpg in both train and test
            folder = split_of(image.parent, self.data.source)
            return folder in (split, UNSPLIT) or image.name not in self.listed[folder]

        candidates = [*filter(may_belong, self.images[stated.name])]
        return closest_image(path, stated, candidates, split, self.data.source)

    def read(self, path: Path, document: dict[str, Any]) -> None:
        data, split = self.data, split_of(path, self.data.source)
        classes = {number: data.names.index(name) for number, name in _classes(document).items()}
        annotations = defaultdict(list)
        for annotation in document["annotations"]:
            if int(annotation.get("iscrowd") or 0):
                data.note("crowd regions left out", path)
            else:
                annotations[str(annotation["image_id"])].append(annotation)
        for entry in document["images"]:
            own = annotations.pop(str(entry["id"]), [])
            image = self._find(path, split, written_path(entry["file_name"]))
            if image is None:
                data.note(MISSING_IMAGES, f"{entry['file_name']} in {path}")
                continue
            if (split, image) in self.described_by:
                first = self.described_by[split, image]
                raise ValueError(f"{image} is listed again after {first}; keep one entry for each image")
            self.described_by[split, image] = path
            try:
                rows = _rows(own, classes)
            except (TypeError, ValueError) as error:
                data.note(UNREADABLE_LABELS, f"{image.name} in {path}: {error}")
            else:
                data.add(split, image, rows, [float(entry.get(side) or 0) for side in ("width", "height")])
        data.note(
            "boxes left out because their image_id is not listed", path, sum(map(len, annotations.values()))
        )


def read(documents: Documents, files: list[Path], data: DetectionData) -> None:
    reader = _Reader(files, data)
    training_first = sorted(documents, key=lambda path: split_of(path, data.source) != "train")
    for step in (reader.survey, reader.read):
        for path in training_first:
            try:
                step(path, documents[path])
            except KeyError as error:
                raise ValueError(f"{path} lacks the COCO field {error}") from error
            except (AttributeError, TypeError, ValueError) as error:
                raise ValueError(f"{path}: {error}") from error
