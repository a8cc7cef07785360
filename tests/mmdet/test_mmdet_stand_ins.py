"""Through mmcv's and mmdet's own entry points, against answers worked out another way."""

import mmcv.ops
import pytest
import stand_ins
import torch
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss, sigmoid_focal_loss


@pytest.mark.parametrize(("offset", "kept"), [(0, [2, 1, 0]), (1, [2, 1])])
def test_nms(offset, kept):
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 12, 12]])  # IoU 1/3, or 1/2 with the offset
    _, found = mmcv.ops.nms(boxes, torch.tensor([0.5, 0.7, 0.9]), 0.4, offset)
    assert found.tolist() == kept


@pytest.mark.parametrize(("aligned", "shift"), [(True, -0.5), (False, 0)])
def test_roi_align_of_a_ramp_gives_the_centres_of_its_bins(aligned, shift):
    ramp = torch.arange(16.0).expand(1, 1, 16, 16)
    found = mmcv.ops.RoIAlign(2, spatial_scale=0.5, aligned=aligned)(
        ramp, torch.tensor([[0.0, 4, 4, 20, 20]])
    )
    torch.testing.assert_close(found[0, 0], torch.tensor([[4.0, 8.0]] * 2) + shift)


def test_deformable_convolution_samples_each_channel_at_its_own_offset():
    features, offset = torch.rand(1, 2, 5, 6), torch.zeros(1, 4, 5, 6)
    offset[:, 0], offset[:, 3] = 1, 2  # channel 0 one row down, channel 1 two columns right
    found = mmcv.ops.deform_conv2d(
        features, offset, torch.ones(2, 1, 1, 1), 1, 0, 1, 2, 2
    )  # as TOOD calls it
    torch.testing.assert_close(found[0, 0, :-1], features[0, 0, 1:])
    torch.testing.assert_close(found[0, 1, :, :-2], features[0, 1, :, 2:])


def test_focal_loss_of_mmdets_gpu_path_equals_that_of_its_cpu_path():
    logits, labels = torch.randn(6, 3), torch.tensor([0, 1, 2, 3, 3, 1])
    one_hot = torch.nn.functional.one_hot(labels, 4)[:, :3]
    settings = {"weight": torch.rand(6), "gamma": 1.5, "alpha": 0.3, "avg_factor": 4}
    expected = py_sigmoid_focal_loss(logits, one_hot, **settings)
    torch.testing.assert_close(sigmoid_focal_loss(logits, labels, **settings), expected)


def test_an_operator_without_a_stand_in_says_so():
    with pytest.raises(NotImplementedError, match="softnms has no stand-in"):
        mmcv.ops.soft_nms(torch.tensor([[0.0, 0, 2, 2]]), torch.ones(1))
    with pytest.raises(NotImplementedError, match="pool_mode='max'"):
        mmcv.ops.RoIAlign(2, pool_mode="max")(torch.rand(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]]))


def test_operators_that_are_present_are_left_alone(monkeypatch):
    compiled = object()
    monkeypatch.setattr(mmcv.ops, "deform_conv2d", compiled)
    stand_ins.install()  # mmcv._ext can be found by now
    assert mmcv.ops.deform_conv2d is compiled
