"""Fine-tune DETR or RT-DETR with a UnitModule. Run it with python or torchrun."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert
from training_loop import DEVICE, RANK, Batch, fit, options, print_coco_scores
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from unitfast import UCRT, UnitModule, datasets
from unitfast.integrations.transformers import UnitDetector

ucrt = UCRT()


def collate(processor: Any, batch: Batch) -> Any:
    labels = []
    for image, target in batch:  # boxes are fractions of the unpadded image, as post-processing takes them
        size = torch.tensor([image.shape[2], image.shape[1]] * 2)
        labels.append(
            {"class_labels": target["labels"], "boxes": box_convert(target["boxes"], "xyxy", "cxcywh") / size}
        )
    return processor([ucrt(image) for image, _ in batch], return_tensors="pt"), labels


def loss_of(model: nn.Module, batch: Any) -> Tensor:
    labels = [{name: value.to(DEVICE) for name, value in label.items()} for label in batch[1]]
    return model(**batch[0].to(DEVICE), labels=labels).loss


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a Hugging Face name or folder")
    arguments = parser.parse_args()
    data = datasets.read(arguments.data)
    train, _ = data.for_training()
    scored = data.splits[data.validation_split()]  # val, or test where there is none
    if RANK == 0:
        print(data.report())
    torch.manual_seed(RANK)
    detector = AutoModelForObjectDetection.from_pretrained(
        arguments.model, id2label=dict(enumerate(data.names)), ignore_mismatched_sizes=True
    )
    side = arguments.imgsz
    fixed = detector.config.model_type != "detr"  # RT-DETR stretches images to a square; DETR pads them
    size = {"height": side, "width": side} if fixed else {"shortest_edge": side, "longest_edge": side}
    processor = AutoImageProcessor.from_pretrained(arguments.model, size=size)
    model = UnitDetector(detector, processor, UnitModule(downscale=arguments.downscale))

    def detect(image: Tensor) -> dict[str, Tensor]:
        output = model(**processor(image, return_tensors="pt").to(DEVICE))
        return processor.post_process_object_detection(output, 0.0, [image.shape[-2:]])[0]

    save = partial(model.save_pretrained, arguments.output)
    backbone = detector.model.backbone.parameters()
    fit(model, train, arguments, partial(collate, processor), loss_of, save, 0.1, backbone)
    if RANK == 0:
        model.eval()
        print_coco_scores(scored, data.names, detect)


if __name__ == "__main__":
    main()
