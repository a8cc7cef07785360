"""A few drawn scenes, written in each label format."""

import json

import numpy as np
from PIL import Image, ImageDraw

NAMES = ["starfish", "urchin"]
COLOURS = [(235, 120, 40), (25, 15, 50)]
# Width, height, then each object's class, left, top, right and bottom.
SCENES = [
    (96, 64, [(0, 8, 10, 40, 42), (1, 56, 24, 88, 56)]),
    (64, 96, [(1, 14, 8, 50, 40), (0, 20, 54, 56, 88)]),
    (96, 96, [(0, 44, 40, 88, 84)]),
    (96, 64, [(1, 20, 12, 64, 52)]),
]


def picture_of(scene):
    width, height, objects = scene
    water = np.random.default_rng(0).normal((40, 120, 130), 4, (height, width, 3))
    picture = Image.fromarray(water.astype(np.uint8))
    for number, left, top, right, bottom in objects:
        ImageDraw.Draw(picture).ellipse((left, top, right - 1, bottom - 1), COLOURS[number])
    return picture


def draw(path, scene):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture_of(scene).save(path)
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def yolo_text(scene):
    w, h, objects = scene
    return "".join(
        f"{n} {(x0 + x1) / 2 / w} {(y0 + y1) / 2 / h} {(x1 - x0) / w} {(y1 - y0) / h}\n"
        for n, x0, y0, x1, y1 in objects
    )


def voc_text(scene, header=""):
    objects = "".join(
        f"<object><name>{NAMES[n]}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for n, x0, y0, x1, y1 in scene[2]
    )
    return f"<annotation>{header}{objects}</annotation>"


def coco_document(scenes=SCENES, first_id=1):
    return {
        "categories": [{"id": first_id + n, "name": name} for n, name in enumerate(NAMES)],
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "width": w, "height": h} for i, (w, h, _) in enumerate(scenes)
        ],
        "annotations": [
            {"image_id": i, "category_id": first_id + n, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for i, scene in enumerate(scenes)
            for n, x0, y0, x1, y1 in scene[2]
        ],
    }


def write_yolo(root, splits=("train", "val")):
    for split in splits:
        for index, scene in enumerate(SCENES):
            draw(root / "images" / split / f"{index}.jpg", scene)
            write(root / "labels" / split / f"{index}.txt", yolo_text(scene))
    entries = "".join(f"{split}: images/{split}\n" for split in splits)
    write(root / "data.yaml", f"{entries}names: {NAMES}\n")
    return root


def write_coco(root, splits=("train", "test"), document=None):
    """DUO's layout."""
    for split in splits:
        for index, scene in enumerate(SCENES):
            draw(root / "images" / split / f"{index}.jpg", scene)
        write(root / "annotations" / f"instances_{split}.json", json.dumps(document or coco_document()))
    return root


def write_voc(root, splits=("train", "val")):
    """URPC's layout."""
    for split in splits:
        for index, scene in enumerate(SCENES):
            draw(root / split / "image" / f"{index}.jpg", scene)
            write(root / split / "box" / f"{index}.xml", voc_text(scene))
    return root


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
