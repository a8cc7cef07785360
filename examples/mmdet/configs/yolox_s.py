_base_ = ["mmyolo::yolox/yolox_s_fast_8xb8-300e_coco.py", "_base_/yolo.py"]

model = dict(
    type="UnitYOLODetector",
    data_preprocessor=dict(_base_.unit_preprocessor, batch_augments=None),
    bbox_head=dict(head_module=dict(num_classes=_base_.duo_classes)),
)
train_dataloader = _base_.duo_train
val_dataloader = test_dataloader = _base_.duo_test
val_evaluator = test_evaluator = _base_.duo_metric
auto_scale_lr = _base_.duo_scale_lr
train_cfg = _base_.duo_loop
custom_hooks = [dict(type="mmdet.SyncNormHook", priority=48), *_base_.duo_hooks]
optim_wrapper = dict(clip_grad=dict(max_norm=55))
param_scheduler = [
    dict(type="mmdet.QuadraticWarmupLR", by_epoch=False, end=1000),
    dict(type="CosineAnnealingLR", begin=5, end=_base_.duo_epochs, eta_min_ratio=0.05),
]
