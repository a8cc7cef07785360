_base_ = ["mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", "_base_/resnet.py"]

_base_.unit_preprocessor.unit_module.loss_sp.loss_weight = 0.1
model = dict(
    type="UnitFCOS",
    data_preprocessor=_base_.unit_preprocessor,
    bbox_head=dict(num_classes=_base_.duo_classes),
)
train_dataloader = _base_.duo_train
val_dataloader = test_dataloader = _base_.duo_test
val_evaluator = test_evaluator = _base_.duo_metric
auto_scale_lr = _base_.duo_scale_lr
