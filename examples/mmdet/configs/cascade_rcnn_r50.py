_base_ = ["mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py", "_base_/resnet.py"]

model = dict(
    type="UnitCascadeRCNN",
    data_preprocessor=_base_.unit_preprocessor,
    roi_head=dict(
        bbox_head=[dict(head, num_classes=_base_.duo_classes) for head in _base_.model.roi_head.bbox_head]
    ),
)
train_dataloader = _base_.duo_train
val_dataloader = test_dataloader = _base_.duo_test
val_evaluator = test_evaluator = _base_.duo_metric
auto_scale_lr = _base_.duo_scale_lr
optim_wrapper = dict(clip_grad=dict(max_norm=35))
