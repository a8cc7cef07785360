# What all 13 configs share. mmengine refuses a name that two bases define, so the settings here
# and in yolo.py and resnet.py have names of their own, and each config puts them in place.
custom_imports = dict(imports=["unitfast.integrations.mmdet"])

unit_module = dict(
    type="UnitModule",
    unit_backbone=dict(type="UnitBackbone", stem_channels=(32, 32), large_kernels=(9, 9)),
    t_head=dict(type="THead", in_channels=32, hid_channels=32),
    a_head=dict(type="AHead"),
    loss_t=dict(type="TransmissionLoss", loss_weight=500),
    loss_sp=dict(type="SaturatedPixelLoss", loss_weight=0.01),
    loss_tv=dict(type="TotalVariationLoss", loss_weight=0.01),
    loss_cc=dict(type="ColorCastLoss", loss_weight=0.1),
    loss_acc=dict(type="AssistingColorCastLoss", channels=32, loss_weight=0.1),
)

duo = dict(data_root="data/DUO", metainfo=dict(classes=("holothurian", "echinus", "scallop", "starfish")))
duo_classes = len(duo["metainfo"]["classes"])
duo_train = dict(
    batch_size=4,  # on each of two GPUs
    num_workers=4,
    dataset=dict(duo, ann_file="annotations/instances_train.json", data_prefix=dict(img="images/train")),
)
duo_test = dict(
    batch_size=1,
    num_workers=2,
    dataset=dict(duo, ann_file="annotations/instances_test.json", data_prefix=dict(img="images/test")),
)
duo_metric = dict(ann_file=f"{duo['data_root']}/{duo_test['dataset']['ann_file']}")
duo_scale_lr = dict(enable=False, base_batch_size=8)
