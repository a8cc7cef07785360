_base_ = ["mmdet::detr/detr_r50_8xb2-500e_coco.py", "_base_/resnet.py"]

_base_.unit_preprocessor.unit_module.loss_t.loss_weight = 1000
model = dict(
    type="UnitDETR",
    data_preprocessor=_base_.unit_preprocessor,
    bbox_head=dict(num_classes=_base_.duo_classes),
)
train_dataloader = _base_.duo_train
val_dataloader = test_dataloader = _base_.duo_test
val_evaluator = test_evaluator = _base_.duo_metric
auto_scale_lr = _base_.duo_scale_lr
