"""Pascal VOC XML files, as the challenge, URPC and LabelImg write them."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from unitfast.datasets.folders import closest_image, lines_of, split_of, with_suffix, written_path
from unitfast.datasets.records import MISSING_IMAGES, UNREADABLE_LABELS, UNSPLIT, DetectionData


class _Label(NamedTuple):
    filename: Path
    frame: list[float]
    objects: list[tuple[str, float, float, float, float]]


def _text(element: ElementTree.Element, tag: str) -> str:
    if not (text := element.findtext(tag, "").strip()):
        raise ValueError(f"an object has no {tag}")
    return text


def _parse(path: Path) -> _Label:
    root = ElementTree.parse(path).getroot()
    if root.tag != "annotation":
        raise ValueError(f"its root is <{root.tag}>, not VOC's <annotation>")
    objects = []
    for item in root.iterfind("object"):
        if len(item):  # some URPC files have an empty <object/>
            corners = (float(_text(item, f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax"))
            left, top, right, bottom = corners
            objects.append((_text(item, "name"), left, top, right, bottom))
    frame = [float(root.findtext(f"size/{side}", "").strip() or 0) for side in ("width", "height")]
    return _Label(written_path(root.findtext("filename", "")), frame, objects)


def _image_sets(files: list[Path]) -> dict[str, str]:
    """The split of each name in ImageSets. The narrower lists come last, and win over trainval."""
    lists = [path for path in with_suffix(files, [".txt"]) if "ImageSets" in path.parts[-3:-1]]
    lists = [path for path in lists if path.parent.name in ("ImageSets", "Main")]
    return {
        name: split
        for stem, split in (("trainval", "train"), ("train", "train"), ("test", "test"), ("val", "val"))
        for path in lists
        if path.stem == stem
        for name in lines_of(path)
        if name
    }


def read(files: list[Path], data: DetectionData) -> None:
    labels, unreadable = {}, set()
    for path in with_suffix(files, [".xml"]):
        try:
            labels[path] = _parse(path)
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            data.note(UNREADABLE_LABELS, f"{path}: {error}")
            unreadable.add(path.stem)
    data.names = sorted({name for label in labels.values() for name, *_ in label.objects})
    unlabelled = defaultdict(list)
    for image in with_suffix(files):
        unlabelled[image.stem].append(image)
    image_sets = _image_sets(files)
    for path, label in labels.items():
        folder = split_of(path.parent, data.source)
        # The file's own name comes first: <filename> goes stale when files are renamed.
        stem = path.stem if path.stem in unlabelled else label.filename.stem
        candidates = [
            image
            for image in unlabelled.get(stem, ())
            if folder == UNSPLIT or split_of(image.parent, data.source) in (folder, UNSPLIT)
            if stem == path.stem or path.with_stem(stem) not in labels
        ]
        found = closest_image(path, label.filename, candidates, folder, data.source)
        if found is None:
            data.note(MISSING_IMAGES, path)
            continue
        unlabelled[stem].remove(found)
        if image_sets and path.stem not in image_sets:
            data.note("images left out because no ImageSets list names them", found)
            continue
        split = image_sets.get(
            path.stem, split_of(found.parent, data.source) if folder == UNSPLIT else folder
        )
        rows = [(data.names.index(item[0]), *item[1:]) for item in label.objects]
        data.add(split, found, rows, label.frame)
    for remaining in unlabelled.values():
        for image in remaining:
            if image.stem not in unreadable:
                data.note("images left out for want of an XML file", image)
