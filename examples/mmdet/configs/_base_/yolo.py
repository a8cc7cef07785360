# The paper's settings for the YOLO-like detectors: 100 epochs at 640 x 640, without mosaic.
_base_ = "common.py"

unit_preprocessor = dict(type="UnitYOLOv5DetDataPreprocessor", unit_module=_base_.unit_module)

duo_resize = dict(type="mmdet.Resize", scale=(640, 640), keep_ratio=True)
duo_pad = dict(type="mmdet.Pad", pad_to_square=True, pad_val=dict(img=(114, 114, 114)))
duo_train = dict(
    # Inherited from another package, it would carry a _scope_ that mmengine passes to the function.
    collate_fn=dict(_delete_=True, type="yolov5_collate"),
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="mmdet.LoadAnnotations", with_bbox=True),
            duo_resize,
            dict(type="UnderwaterColorRandomTransfer"),  # before the padding, which it would tint
            duo_pad,
            dict(type="mmdet.RandomFlip", prob=0.5),
            dict(type="mmdet.PackDetInputs"),
        ]
    ),
)
duo_test = dict(
    dataset=dict(
        batch_shapes_cfg=None,
        pipeline=[
            dict(type="LoadImageFromFile"),
            duo_resize,
            duo_pad,
            dict(type="mmdet.LoadAnnotations", with_bbox=True),
            dict(type="mmdet.PackDetInputs"),
        ],
    )
)

duo_epochs = 100
duo_loop = dict(max_epochs=duo_epochs, val_interval=10, dynamic_intervals=None)
# In place of mmyolo's hooks, which switch to its own augmentation for the last epochs.
duo_hooks = [dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=1e-4, update_buffers=True, priority=49)]

# YOLOv5 to v8. Their scheduler warms up for the longer of warmup_epochs and 1000 iterations.
duo_sgd = dict(momentum=0.9, batch_size_per_gpu=_base_.duo_train.batch_size)
duo_scheduler = dict(param_scheduler=dict(max_epochs=duo_epochs, warmup_epochs=0))
