"""UnitModule in a plain training loop. The model here marks object centres; put your own in its place."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms.v2.functional import resize

from unitfast import UCRT, UnitModule, datasets

STRIDE = 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True, help="a data.yaml, or a folder in YOLO, COCO or VOC form")
parser.add_argument("-o", "--output", type=Path, required=True, help="a folder for the weights")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--cells", type=int, default=20, help=f"images are {STRIDE} times as many pixels wide")
arguments = parser.parse_args()

torch.manual_seed(0)
data = datasets.read(arguments.data)
ucrt = UCRT()


def collate(batch: list[tuple[Tensor, dict[str, Tensor]]]) -> tuple[Tensor, Tensor]:
    cells = arguments.cells
    centres = torch.zeros(len(batch), len(data.names), cells, cells)
    for index, (image, target) in enumerate(batch):
        x, y = target["boxes"].view(-1, 2, 2).mean(1).unbind(1)
        rows, columns = (y * cells / image.shape[1]).long(), (x * cells / image.shape[2]).long()
        centres[index, target["labels"], rows, columns] = 1
    return torch.stack([ucrt(resize(image, [STRIDE * cells] * 2)) for image, _ in batch]), centres


model = nn.Sequential(
    *(nn.Sequential(nn.Conv2d(inputs, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()) for inputs in (3, 32, 32)),
    nn.Conv2d(32, len(data.names), 1),
)
unit = UnitModule()
optimiser = torch.optim.AdamW([*model.parameters(), *unit.parameters()], lr=0.002)  # 1. train both
loader = DataLoader(data.for_training()[0], batch_size=16, shuffle=True, collate_fn=collate)

for epoch in range(arguments.epochs):
    total = 0.0
    for images, centres in loader:
        enhanced, unit_losses = unit.loss(images)  # 2. enhance, before any normalisation
        task_loss = F.binary_cross_entropy_with_logits(model(enhanced), centres)
        optimiser.zero_grad()
        (task_loss + sum(unit_losses.values())).backward()  # 3. add the module's losses
        optimiser.step()
        total += task_loss.item()
    print(f"epoch {epoch + 1}: loss {total / len(loader):.4f}")

unit.save_checkpoint(arguments.output / "unit_module.safetensors")  # at inference: model(unit(images))
torch.save(model.state_dict(), arguments.output / "model.pt")
