_base_ = ["mmyolo::yolov5/yolov5_s-v61_syncbn_fast_8xb16-300e_coco.py", "_base_/yolo.py"]

model = dict(
    type="UnitYOLODetector",
    data_preprocessor=_base_.unit_preprocessor,
    bbox_head=dict(head_module=dict(num_classes=_base_.duo_classes)),
)
train_dataloader = _base_.duo_train
val_dataloader = test_dataloader = _base_.duo_test
val_evaluator = test_evaluator = _base_.duo_metric
auto_scale_lr = _base_.duo_scale_lr
train_cfg = _base_.duo_loop
custom_hooks = _base_.duo_hooks
default_hooks = _base_.duo_scheduler
optim_wrapper = dict(optimizer=_base_.duo_sgd, clip_grad=dict(max_norm=35))
