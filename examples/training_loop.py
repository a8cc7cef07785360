"""What train_torchvision.py and train_transformers.py share: options, the loop, torchrun and COCO AP."""

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.ops import box_convert
from tqdm import tqdm

from unitfast.datasets import Split

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")

Batch = list[tuple[Tensor, dict[str, Tensor]]]  # uint8 images, each with its boxes and labels


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True, help="a data.yaml, or a folder in YOLO, COCO or VOC form")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder for the weights")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--imgsz", type=int, default=640, help="the longer side in pixels")
    parser.add_argument("--batch", type=int, default=4, help="images for each process")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--downscale", type=int, default=1, help="estimate t on a smaller image: 2, 4 or 8")
    parser.add_argument("--workers", type=int, default=2)
    return parser


def fit(
    model: nn.Module,
    split: Split,
    arguments: argparse.Namespace,
    collate: Callable[[Batch], Any],
    loss_of: Callable[[nn.Module, Any], Tensor],
    save: Callable[[], None],
    max_norm: float,
    pretrained: Iterable[nn.Parameter] = (),
) -> None:
    """The `pretrained` weights learn at a tenth of the rate."""
    model.to(DEVICE).train()
    if WORLD_SIZE > 1:
        if DEVICE.type == "cuda":
            torch.cuda.set_device(DEVICE)
        dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
        # RT-DETR leaves some weights unused on a batch without boxes.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    sampler = DistributedSampler(split, WORLD_SIZE, RANK)
    loader = DataLoader(
        split, arguments.batch, sampler=sampler, collate_fn=collate, num_workers=arguments.workers
    )
    slow = dict.fromkeys(pretrained)
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in model.parameters() if weight not in slow]},
        {"params": list(slow), "lr": arguments.lr / 10},
    ]
    optimiser = torch.optim.AdamW(groups, arguments.lr, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, arguments.epochs * len(loader))
    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        total = 0.0
        for batch in tqdm(loader, disable=RANK > 0, leave=False):
            loss = loss_of(model, batch)
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimiser.step()
            schedule.step()
            total += loss.item()
        if RANK == 0:
            print(f"epoch {epoch + 1}: loss {total / len(loader):.4f}")
            arguments.output.mkdir(parents=True, exist_ok=True)
            save()
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


@torch.no_grad()
def print_coco_scores(split: Split, names: list[str], detect: Callable[[Tensor], dict[str, Tensor]]) -> None:
    """`detect` gives a uint8 image's boxes, labels (from 0) and scores."""
    truths: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    for index in tqdm(range(len(split)), leave=False):
        image, target = split[index]
        for rows, boxes in ((truths, target), (found, detect(image))):
            scores = boxes.get("scores", torch.ones(len(boxes["labels"]))).tolist()
            xywh = box_convert(boxes["boxes"], "xyxy", "xywh").tolist()
            for box, label, score in zip(xywh, boxes["labels"].tolist(), scores, strict=True):
                row = {"id": len(rows) + 1, "image_id": index, "category_id": label, "bbox": box}
                rows.append(row | {"area": box[2] * box[3], "iscrowd": 0, "score": score})

    def as_coco(annotations: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in range(len(split))],
            "categories": [{"id": index} for index in range(len(names))],
            "annotations": annotations,
        }
        coco.createIndex()
        return coco

    evaluation = COCOeval(as_coco(truths), as_coco(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
