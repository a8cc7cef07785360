# The paper's settings for the detectors on ResNet-50. mmdet's schedules are already the paper's.
_base_ = "common.py"

unit_preprocessor = dict(type="UnitDetDataPreprocessor", unit_module=_base_.unit_module, pad_size_divisor=32)

duo_resize = dict(type="Resize", scale=(1344, 768), keep_ratio=True)
duo_train = dict(
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations", with_bbox=True),
            duo_resize,
            dict(type="UnderwaterColorRandomTransfer"),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ]
    )
)
duo_test = dict(
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            duo_resize,
            dict(type="LoadAnnotations", with_bbox=True),
            dict(type="PackDetInputs"),
        ]
    )
)
