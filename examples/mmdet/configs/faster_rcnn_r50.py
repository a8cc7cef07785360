_base_ = ["mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", "_base_/resnet.py"]

_base_.unit_preprocessor.unit_module.loss_sp.loss_weight = 0.1
model = dict(
    type="UnitFasterRCNN",
    data_preprocessor=_base_.unit_preprocessor,
    roi_head=dict(bbox_head=dict(num_classes=_base_.duo_classes)),
)
train_dataloader = _base_.duo_train
val_dataloader = test_dataloader = _base_.duo_test
val_evaluator = test_evaluator = _base_.duo_metric
auto_scale_lr = _base_.duo_scale_lr
optim_wrapper = dict(clip_grad=dict(max_norm=35))
