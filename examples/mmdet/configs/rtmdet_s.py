_base_ = ["mmyolo::rtmdet/rtmdet_s_syncbn_fast_8xb32-300e_coco.py", "_base_/yolo.py"]

model = dict(
    type="UnitYOLODetector",
    data_preprocessor=_base_.unit_preprocessor,
    bbox_head=dict(head_module=dict(num_classes=_base_.duo_classes)),
    train_cfg=dict(assigner=dict(num_classes=_base_.duo_classes)),
)
train_dataloader = _base_.duo_train
val_dataloader = test_dataloader = _base_.duo_test
val_evaluator = test_evaluator = _base_.duo_metric
auto_scale_lr = _base_.duo_scale_lr
train_cfg = _base_.duo_loop
custom_hooks = _base_.duo_hooks
optim_wrapper = dict(clip_grad=dict(max_norm=35))
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-5, by_epoch=False, end=1000),
    dict(type="CosineAnnealingLR", begin=_base_.duo_epochs // 2, end=_base_.duo_epochs, eta_min_ratio=0.05),
]
