"""The module that `unit=` asks for."""

import os
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from ultralytics.utils import LOGGER

from unitfast import UnitModule, reference
from unitfast.core.recipes import DEFAULT_LOSS_WEIGHTS, PAPER_RECIPE
from unitfast.integrations.ultralytics.constant import TRAINED_MEAN, ConstantTransmission
from unitfast.ops.torch_internals import has_hooks

PRETRAINED = "pretrained"
_SIZES = {"stem_channels", "large_kernels"}
_STARTS_ANEW = {"init", *_SIZES}


def unit_settings(unit: Any) -> dict[str, Any]:
    """Any form of `unit` as constructor arguments, with optional `weights`."""
    if unit is True:
        return {}
    if unit == "paper":
        return PAPER_RECIPE | {"downscale": 1}
    if unit == "constant":
        return {"constant": TRAINED_MEAN}
    if isinstance(unit, reference.UnitModule):
        settings = {name: value for name, value in unit.config().items() if name != "pad_value"}
        return settings | {"backend": unit.backend, "weights": unit}
    if isinstance(unit, str | os.PathLike):
        return {"weights": unit}
    if isinstance(unit, Mapping):
        return dict(unit)
    raise ValueError(
        "unit must be True, False, 'paper', 'pretrained', 'constant', a UnitModule, a weight file or a dict, "
        f"got {unit!r}"
    )


def names_a_start(settings: Mapping[str, Any]) -> bool:
    """Whether these settings leave a model's own module unused."""
    return bool(settings.keys() & {"weights", "constant", *_STARTS_ANEW})


def refuse_hooks(module: torch.nn.Module) -> None:
    if hooked := [name or "the module" for name, layer in module.named_modules() if has_hooks(layer)]:
        raise ValueError(
            f"{hooked[0]} has a hook, which a checkpoint cannot hold. Remove it (for pruning, with "
            "prune.remove), or register it on trainer.model in an on_train_start callback"
        )


def _copied(module: reference.UnitModule, settings: Mapping[str, Any]) -> Any:
    """With any changed layers. By pickling, so that what a checkpoint cannot hold fails before training."""
    refuse_hooks(module)
    with torch.random.fork_rng(devices=[]):
        checked = reference.UnitModule(**settings)
    for name in _SIZES & settings.keys():
        if getattr(checked, name) != getattr(module, name):
            raise ValueError(f"{name} cannot change in a module that has its weights")
    try:
        copy = pickle.loads(pickle.dumps(module))
    except (pickle.PicklingError, AttributeError, RuntimeError) as error:
        raise ValueError(f"a checkpoint cannot hold this module: {error}") from error
    for name in settings:
        setattr(copy, name, getattr(checked, name))
    return copy.to("cpu", torch.float32).train().requires_grad_()


def _recipe(inherited: UnitModule | None, needs: Mapping[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """The settings of the detector's own module, with those that are asked for."""
    own: dict[str, Any] = {} if inherited is None else inherited.config() | {"backend": inherited.backend}
    weights = own.get("loss_weights", DEFAULT_LOSS_WEIGHTS) | dict(asked.get("loss_weights") or {})
    return {**needs, **own, **asked, "loss_weights": weights}


def _built(settings: dict[str, Any], inherited: UnitModule | None, needs: Mapping[str, Any]) -> UnitModule:
    weights = settings.pop("weights", None)
    if weights == PRETRAINED:  # the file's other settings are for pictures that people look at
        shipped = UnitModule.pretrained()
        sizes = {name: settings.get(name, getattr(shipped, name)) for name in _SIZES}
        recipe = _recipe(inherited, needs, settings | sizes)
        return UnitModule.from_checkpoint(shipped.state_dict(), "rgb", **recipe)
    if weights is not None:  # they keep the factor that they were trained with
        given = {name: value for name, value in needs.items() if name != "downscale"} | settings
        if isinstance(weights, reference.UnitModule):
            return _copied(weights, given)
        return UnitModule.from_checkpoint(weights, **given)
    if inherited is not None and not settings.keys() & _STARTS_ANEW:
        return _copied(inherited, _recipe(inherited, needs, settings))
    if inherited is not None:
        LOGGER.warning(f"unit sets {sorted(settings.keys() & _STARTS_ANEW)}, so the UnitModule starts anew")
    return UnitModule(**{**needs, **settings})


def build_module(unit: Any, inherited: Any, needs: Mapping[str, Any]) -> Any:
    """`inherited` is the starting model's module, and `needs` the settings that suit its kind of model."""
    settings = unit_settings(unit)
    if isinstance(inherited, ConstantTransmission):
        settings, inherited = settings or {"constant": inherited.t}, None
    if "constant" in settings:
        if idle := sorted(settings.keys() - {"constant"}):
            raise ValueError(f"a constant t has no network, so {', '.join(idle)} would have no effect")
        return ConstantTransmission(settings["constant"], needs["pad_value"])
    try:
        module = _built(settings, inherited, needs)
    except TypeError as error:
        raise ValueError(f"unit={unit!r}: {error}") from error
    module.working_size = None  # a detector gets one factor at every size
    return module
