"""Joint training: ultralytics' own trainer, with the module, UCRT and our data reading."""

from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.data import YOLODataset
from ultralytics.data.utils import get_split_fraction
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import load_checkpoint
from ultralytics.utils import DEFAULT_CFG, LOGGER, RANK, colorstr
from ultralytics.utils.torch_utils import unwrap_model

import unitfast
from unitfast.core.checks import as_float
from unitfast.integrations.ultralytics import origin, picture, trust
from unitfast.integrations.ultralytics.data import prepare_as_begun, prepare_data, shares_test_data
from unitfast.integrations.ultralytics.model import (
    GREY,
    UnitDetectionModel,
    detector_of,
    detector_yaml,
    enhancer_of,
    module_of,
)
from unitfast.integrations.ultralytics.saving import SavingTrainer, WholeYAML
from unitfast.integrations.ultralytics.unit_option import build_module, refuse_hooks
from unitfast.integrations.ultralytics.validator import CocoIdsValidator

OPTIONS = ("unit", "ucrt", "holdout", "rename")
# The staged data of an earlier stage that version 0.1.0 trained, or "" if no detector stage had begun.
BEGUN_WITH = "begun_with"
PICTURE_ROWS = 4
HSV_GAINS = ("hsv_h", "hsv_s", "hsv_v")


def build_ucrt(settings: Any, channel_order: str = "bgr") -> nn.Module:
    try:
        return unitfast.UCRT(**settings, channel_order=channel_order)
    except TypeError as error:
        raise ValueError(f"ucrt={settings!r}: {error}") from error


class UCRTDataset(YOLODataset):
    """Recolours each image as it is loaded, before mosaics and letterboxes add their grey."""

    def __init__(self, ucrt: nn.Module, **settings: Any) -> None:
        self.ucrt = ucrt
        super().__init__(**settings)

    def get_image_and_label(self, index: int) -> dict[str, Any]:
        label = super().get_image_and_label(index)
        label["img"] = self.ucrt(label["img"])
        return label


class JointTrainer(SavingTrainer):
    """Takes `OPTIONS` beside ultralytics' settings. The task's stock trainer is a subclass's second base.

    A multi-GPU launch and a resumed run receive only ultralytics' settings and the model. So the
    options are kept in the model.
    """

    option_names: tuple[str, ...] = OPTIONS
    picture_name = "unit_module.jpg"
    model_class: Any
    validator_class: Any
    dataset_class: Any = UCRTDataset

    def __init__(
        self, cfg: Any = DEFAULT_CFG, overrides: dict[str, Any] | None = None, _callbacks: Any = None
    ) -> None:
        overrides = dict(overrides or {})
        self.options = {
            name: value for name in self.option_names if (value := overrides.pop(name, None)) is not None
        }
        self.begun_with: str | None = overrides.pop(BEGUN_WITH, None)
        super().__init__(cfg, overrides, _callbacks)

    def get_dataset(self) -> dict[str, Any]:
        # The processes of a multi-GPU launch take what their parent has staged.
        if RANK == -1 or self.options.keys() & {"holdout", "rename"} or not origin.of_staged(self.args.data):
            self.args.data = self._prepared_data()
        return super().get_dataset()

    def _prepared_data(self) -> str:
        data, split, begun_with = self.args.data, self.args.split, self.begun_with
        holdout, rename = self.options.get("holdout"), self.options.get("rename")
        trained_with = None
        if self.resume:
            model = load_checkpoint(self.args.resume)[0]
            data, holdout = self._resumed_data(model, data, holdout)
            begun_with = model.args["data"] if shares_test_data(model.args["data"]) else None
            if first := origin.of_model(model):
                if rename not in (None, first.get("rename")):
                    LOGGER.warning("Resume ignores ['rename'], using the checkpoint's")
                rename, trained_with = None, first.get("rename")
        if begun_with is not None:
            return prepare_as_begun(begun_with, data, split, holdout)
        return prepare_data(
            data,
            task=self.args.task,
            training=True,
            split=split,
            holdout=holdout,
            rename=rename,
            trained_with=trained_with,
        )

    def setup_model(self) -> Any:
        checkpoint = super().setup_model()
        if self.device.type == "cpu" and getattr(self.args, "channels_last", None):
            # ultralytics does this on CUDA alone, but oneDNN's convolutions gain too, depthwise ones most.
            self.model.model.to(memory_format=torch.channels_last)
            self.args.channels_last = None  # or it warns that the setting is ignored
        return checkpoint

    def get_validator(self) -> Any:
        return self.validator_class(self.test_loader, self.save_dir, copy(self.args), self.callbacks)

    def _resumed_data(self, model: Any, data: Any, holdout: float | None) -> tuple[Any, float | None]:
        """The data may have moved, but the same images stay held out."""
        if (first := origin.of_model(model)) is not None:
            if holdout not in (None, first["holdout"]):
                LOGGER.warning("Resume ignores ['holdout'], using the checkpoint's")
            if origin.is_staged(data):
                data = (origin.of_staged(data) or first)["source"]
            return data, first["holdout"]
        if origin.is_staged(data) and not Path(data).exists():
            raise ValueError(
                f"{self.args.resume} names only a deleted copy of its data: pass data=, "
                "and holdout= if the run had one"
            )
        if holdout is None and origin.is_staged(model.args["data"]):
            LOGGER.warning(f"{self.args.resume} does not record its holdout: pass holdout= if it had one")
        return data, holdout

    @trust.restricted()
    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        description, inherited = detector_yaml(cfg), module_of(weights)
        unit = self.options.get("unit", "unit" in self.option_names)
        ucrt = self.options.get("ucrt", unit is not False)
        if self.resume:
            if ignored := sorted(self.options.keys() & {"unit", "ucrt"}):
                LOGGER.warning(f"Resume ignores {ignored}, using the checkpoint's")
            unit, ucrt = inherited is not None, description.get("ucrt", False)
        description.pop("ucrt", None)
        description[origin.KEY] = origin.of_staged(self.args.data)
        if ucrt is not False:
            description["ucrt"] = {} if ucrt is True else ucrt
            self._turn_off_hsv_jitter()
        if enhancer_of(weights) is not None and (unit is False or inherited is None):
            LOGGER.warning("Training without the enhancer that these weights were trained with")
            weights = detector_of(weights)
        if unit is False:
            return super().get_model(description, weights, verbose)
        model = self.new_model(description, verbose and RANK == -1)
        if inherited is not None:
            refuse_hooks(inherited)  # before `load`, which cannot copy a pruned layer
        if weights:
            model.load(weights)
        model.unit_module = build_module(unit, inherited, model.module_settings)
        model.info(verbose=verbose and RANK == -1)
        return model

    def new_model(self, description: dict[str, Any], verbose: bool) -> Any:
        model = self.model_class(description, self.data["channels"], self.data["nc"], verbose, summary=False)
        if self.args.cls_remap:  # `load` then matches the head's rows by name
            model.names = self.data["names"]
        return model

    def _turn_off_hsv_jitter(self) -> None:
        if changed := [
            name for name in HSV_GAINS if getattr(self.args, name) not in (0, getattr(DEFAULT_CFG, name))
        ]:
            raise ValueError(
                f"UCRT replaces ultralytics' HSV jitter: pass ucrt=False to use {', '.join(changed)}"
            )
        for name in HSV_GAINS:
            setattr(self.args, name, 0.0)
        if RANK in (-1, 0):
            WholeYAML.save(self.save_dir / "args.yaml", dict(self.args))

    def build_dataset(self, img_path: str, mode: str = "train", batch: int | None = None) -> Any:
        model: Any = unwrap_model(self.model)
        settings = getattr(model, "student_model", model).yaml.get("ucrt")
        if mode != "train" or settings is None:
            return super().build_dataset(img_path, mode, batch)
        return self.recoloured_dataset(settings, img_path, batch)

    def recoloured_dataset(self, ucrt: Any, img_path: str, batch: int | None) -> Any:
        args = self.args
        return self.dataset_class(  # as ultralytics' builder would, which takes no class
            build_ucrt(ucrt),
            img_path=img_path,
            data=self.data,
            batch_size=batch,
            stride=max(int(unwrap_model(self.model).stride.max()), 32),
            pad=0.0,
            augment=True,
            hyp=args,
            prefix=colorstr("train: "),
            cache=args.cache or None,
            fraction=1.0 if self.data.get("complete") else get_split_fraction(args.fraction, "train"),
            **{name: getattr(args, name) for name in ("imgsz", "rect", "single_cls", "task", "classes")},
        )

    def save_model(self) -> bool:
        saved = super().save_model()
        self._save_picture(self.save_dir / self.picture_name)
        return saved

    def picture_panels(self, image: Tensor) -> dict[str, Tensor]:
        """What the run's picture shows beside an image, by title. [3, H, W] each."""
        model = self.ema.ema
        if (module := module_of(getattr(model, "student_model", model))) is None:
            return {}
        enhanced, transmission, _ = module.predict(image, show=True)
        return {picture.TRANSMISSION: transmission, "Enhanced": enhanced}

    @torch.no_grad()
    def _save_picture(self, path: Path) -> None:
        """A row for each of a few validation images."""
        dataset = self.test_loader.dataset
        rows = []
        for index in range(0, len(dataset), -(-len(dataset) // PICTURE_ROWS)):
            image = as_float(dataset[index]["img"].to(self.device), torch.float32)
            if not (panels := self.picture_panels(image)):
                return
            rows.append(picture.without_bars({"Input": image} | panels, GREY))
        picture.write(path, rows)


class UnitTrainer(JointTrainer, DetectionTrainer):
    model_class = UnitDetectionModel
    validator_class = CocoIdsValidator


class ModuleFreeTrainer(UnitTrainer):
    """A stock model, with our data reading and saving, and UCRT on request."""

    option_names: tuple[str, ...] = ("ucrt", "holdout", "rename")
