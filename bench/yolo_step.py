"""What the YOLO benchmarks share: an offline ultralytics, a batch and a training step."""

import torch
from offline import isolate_ultralytics

import unitfast
from unitfast import reference

BATCH, SIZE, BOXES = 4, 640, 8
MODULES = {"ours": unitfast.UnitModule, "reference": reference.UnitModule}


def offline_ultralytics():
    threads = torch.get_num_threads()
    ultralytics = isolate_ultralytics()
    torch.set_num_threads(threads)  # importing ultralytics sets OMP_NUM_THREADS
    torch.manual_seed(0)
    return ultralytics


def yolos(ultralytics, name):
    from unitfast.integrations.ultralytics.model import MODULE_SETTINGS, UnitDetectionModel

    models = {"plain": ultralytics.nn.tasks.DetectionModel(name, nc=4, verbose=False)}
    for variant, kind in MODULES.items():
        models[variant] = UnitDetectionModel(name, nc=4, verbose=False)
        models[variant].unit_module = kind(**MODULE_SETTINGS | {"downscale": 1})
    for model in models.values():
        model.train().args = ultralytics.cfg.get_cfg()
    return models


def training_step(model, preprocess=dict, batch=BATCH, size=SIZE, amp=False):
    """Forward, losses, backward, clipping and SGD, for a model of four classes. `amp` is float16."""
    device = next(model.parameters()).device
    image = torch.rand(batch, 3, size, size)
    image[:, :, : size // 8] = image[:, :, -size // 8 :] = 114 / 255  # a 4:3 frame's bars
    tensors = {
        "img": image,
        "batch_idx": torch.arange(batch).repeat_interleave(BOXES).float(),
        "cls": torch.randint(4, (batch * BOXES, 1)).float(),
        "bboxes": torch.rand(batch * BOXES, 4) * torch.tensor([0.6, 0.6, 0.2, 0.2]) + 0.1,
    }
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    # From the usual scale, the first steps would overflow and skip the update.
    scaler = torch.amp.GradScaler(device.type, init_scale=1.0, enabled=amp)

    def step():
        optimiser.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=amp):
            loss = model(preprocess(tensors))[0].sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        scaler.step(optimiser)
        scaler.update()

    return step
