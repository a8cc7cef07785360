"""ultralytics' own multi-GPU launch, on two CPU ranks. Only what names a GPU is replaced."""

import sys

import torch
import torch.distributed as dist

from unitfast.integrations.ultralytics import YOLO, UnitTrainer


class CpuRanks(UnitTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        from ultralytics.utils import RANK

        self.world_size, self.ddp = 2, RANK == -1
        self.record = {"images": []}

    def _setup_ddp(self):
        dist.init_process_group("gloo")
        real = torch.nn.parallel.DistributedDataParallel.__init__
        torch.nn.parallel.DistributedDataParallel.__init__ = lambda *args, device_ids, **kwargs: real(
            *args, **kwargs
        )

    def module_weights(self):
        return torch.nn.utils.parameters_to_vector(self.model.module.unit_module.parameters()).detach()

    def preprocess_batch(self, batch):
        self.record.setdefault("start", self.module_weights())
        self.record["images"] += batch["im_file"]
        return super().preprocess_batch(batch)

    def final_eval(self):
        settings = (self.model.module.unit_module.large_kernels, self.train_loader.dataset.ucrt.hue_delta)
        record = self.record | {"end": self.module_weights(), "settings": settings}
        torch.save(record, self.save_dir.parent / f"rank{dist.get_rank()}.pt")


if __name__ == "__main__":
    YOLO("yolov8n.yaml").train(
        CpuRanks,
        data=sys.argv[1],
        save_dir=sys.argv[2],
        unit={"large_kernels": (5,)},
        ucrt={"hue_delta": 9},
        imgsz=64,
        batch=4,
        nbs=4,
        epochs=3,
        plots=False,
        device="cpu",
    )
