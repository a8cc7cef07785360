"""A guided student on two CPU ranks."""

import sys

import torch
from yolo_cpu_ranks import CpuRanks

from unitfast.bgyolo import stages
from unitfast.bgyolo.guidance import GuidedTrainer


class GuidedRanks(CpuRanks, GuidedTrainer):
    def module_weights(self):
        return torch.nn.utils.parameters_to_vector(self.model.module.model[:2].parameters()).detach()

    def final_eval(self):
        record = self.record | {"end": self.module_weights(), "teacher": self.teacher.state_dict()}
        torch.save(record, self.save_dir.parent / f"rank{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    stages.GuidedTrainer = GuidedRanks
    settings = {"imgsz": 64, "batch": 4, "nbs": 4, "epochs": 3, "plots": False, "device": "cpu"}
    stages.train_student(*sys.argv[1:], guidance={"layers": "conv2", "eta1": 0}, weight_decay=0, **settings)
