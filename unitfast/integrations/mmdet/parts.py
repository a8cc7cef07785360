"""The types that a `UnitModule` config nests.

The kernels run the network and its losses whole, so a part only holds parameters and settings,
and refuses the settings that the kernels do not compute.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from mmengine.model import BaseModule
from mmengine.registry import MODELS

from unitfast import reference

Config = Mapping[str, Any]
InitConfig = Config | list[Config] | None


def require(setting: str, value: Any, covered: Any) -> None:
    if value != covered:
        raise ValueError(f"unitfast's kernels cover only {setting}={covered!r}, got {value!r}")


def _require_layer(setting: str, config: Config | None, covered: Config, neutral: Config) -> None:
    """`neutral` holds arguments that, spelled out, change nothing."""
    if config is not None:
        spelled = {key: value for key, value in config.items() if (key, value) not in neutral.items()}
        spelled.pop("inplace", None)
        require(setting, spelled, covered)


def _require_layers(owner: str, padding_mode: str, norm_cfg: Config | None, act_cfg: Config | None) -> None:
    require(f"{owner}.padding_mode", padding_mode, "reflect")
    norm = {"type": "GN", "num_groups": reference.GROUPS}
    _require_layer(f"{owner}.norm_cfg", norm_cfg, norm, {"eps": 1e-5, "affine": True, "requires_grad": True})
    _require_layer(f"{owner}.act_cfg", act_cfg, {"type": "ReLU"}, {})


@MODELS.register_module()
class UnitBackbone(reference.Backbone, BaseModule):
    def __init__(
        self,
        stem_channels: Sequence[int],
        large_kernels: Sequence[int],
        small_kernels: Sequence[int] | None = None,
        in_channels: int = 3,
        dw_ratio: float = 1.0,
        padding_mode: str = "reflect",
        norm_cfg: Config | None = None,
        act_cfg: Config | None = None,
        init_cfg: InitConfig = None,
    ) -> None:
        require("len(unit_backbone.stem_channels)", len(stem_channels), 2)
        if small_kernels is not None:
            require("unit_backbone.small_kernels", tuple(small_kernels), (3,) * len(large_kernels))
        require("unit_backbone.in_channels", in_channels, 3)
        require("unit_backbone.dw_ratio", dw_ratio, 1.0)
        _require_layers("unit_backbone", padding_mode, norm_cfg, act_cfg)
        super().__init__(stem_channels, large_kernels)
        self.stem_channels = stem_channels
        self.large_kernels = large_kernels
        self.init_cfg = deepcopy(init_cfg)


@MODELS.register_module()
class THead(reference.TransmissionHead, BaseModule):
    def __init__(
        self,
        in_channels: int,
        hid_channels: int,
        out_channels: int = 3,
        padding_mode: str = "reflect",
        norm_cfg: Config | None = None,
        act_cfg: Config | None = None,
        init_cfg: InitConfig = None,
    ) -> None:
        require("t_head.hid_channels", hid_channels, in_channels)
        require("t_head.out_channels", out_channels, 3)
        _require_layers("t_head", padding_mode, norm_cfg, act_cfg)
        super().__init__(in_channels)
        self.in_channels = in_channels
        self.init_cfg = deepcopy(init_cfg)


@MODELS.register_module()
@dataclass
class AHead:
    mean_dim: int | Sequence[int] = (-2, -1)
    init_cfg: InitConfig = None  # it has no parameters

    def __post_init__(self) -> None:
        if isinstance(self.mean_dim, int) or {axis % 4 for axis in self.mean_dim} != {2, 3}:
            require("a_head.mean_dim", self.mean_dim, (-2, -1))


@dataclass
class _Loss:
    loss_weight: float = 1.0


@MODELS.register_module()
class TransmissionLoss(_Loss):
    pass


@MODELS.register_module()
class SaturatedPixelLoss(_Loss):
    pass


@MODELS.register_module()
class TotalVariationLoss(_Loss):
    pass


@MODELS.register_module()
class ColorCastLoss(_Loss):
    pass


@MODELS.register_module()
@dataclass
class AssistingColorCastLoss:
    channels: int
    loss_weight: float = 1.0
