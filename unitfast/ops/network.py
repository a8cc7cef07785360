"""The whole network as one forward and one backward operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unitfast import checks
from unitfast.kernels.stages import Cotangents, Scene
from unitfast.ops.library import Call, check_batch, check_shapes, define, differentiate, sum_samples
from unitfast.ops.losses import batch_mean
from unitfast.ops.schedule import Network, Schedule, kept_shapes
from unitfast.reference import POOL_CELLS

CHANNELS = (16, 32, 64)
KERNEL_SIZES = (3, 5, 7, 9, 11, 13)


def check_sizes(stem_channels: Sequence[int], large_kernels: Sequence[int]) -> None:
    if any(channels not in CHANNELS for channels in stem_channels) or any(
        size not in KERNEL_SIZES for size in large_kernels
    ):
        raise ValueError(
            "the fused kernels cover 16, 32 or 64 channels and odd kernels from 3 to 13, got "
            f"stem_channels={tuple(stem_channels)} and large_kernels={tuple(large_kernels)}; "
            "backend='reference' runs other sizes"
        )


def _checked_network(call: Call, image: Tensor, weights: Sequence[Tensor], views: int) -> Network:
    check_batch(image)
    if views not in (1, 2) or len(weights) < 25 or (len(weights) - 11) % 14:
        raise ValueError("the operator takes 1 or 2 views and a UnitModule's parameters in order")
    network = Network.of([call.native(weight) for weight in weights])
    first, channels = weights[0].shape[0], weights[3].shape[0]
    kernels = [block.large.weight.shape[-1] for block in network.blocks]
    check_sizes((first, channels), kernels)
    norm, pointwise = [(channels,)] * 2, (channels, channels, 1, 1)
    shapes = [(first, 3, 3, 3), (first,), (first,), (channels, first, 3, 3), *norm]
    for size in kernels:
        shapes += [
            pointwise,
            *norm,
            (channels, 1, size, size),
            *norm,
            (channels, 1, 3, 3),
            *norm,
            pointwise,
            *norm,
            *norm,
        ]
    shapes += [(channels, channels, 3, 3), *norm, (3, channels, 3, 3), (3,)]
    for index, (weight, shape) in enumerate(zip(weights, shapes, strict=True)):
        if weight.shape != shape:
            raise ValueError(f"parameter {index} must have shape {shape}, got {tuple(weight.shape)}")
    return network


def _forward(
    fake: bool,
    image: Tensor,
    weights: list[Tensor],
    alpha: float,
    t_min: float,
    pad_value: float | None,
    precision: torch.dtype,
    views: int,
    check_range: bool,
    with_losses: bool,
    with_pool: bool,
    show: bool,
    save: bool,
) -> list[Tensor]:
    call = Call(image, *weights, fake=fake)
    network = _checked_network(call, image, weights, views)
    dtype = checks.enhanced_dtype(image, weights[0])
    image = call.native(image)
    images, cells = image.shape[0], (weights[3].shape[0], POOL_CELLS, POOL_CELLS)
    enhanced, light, survey = (
        call.empty(*image.shape, dtype=dtype),
        call.empty(images, 3),
        call.empty(images, 3),
    )
    transmission = call.empty(images * views, *image.shape[1:]) if show or save else None
    losses, colour = (call.empty(images, 4), call.empty(images, 3)) if with_losses else (None, None)
    pooled = call.empty(images, *cells) if with_pool else None
    winners = call.empty(images, *cells, dtype=torch.int64) if with_pool else None
    shapes = kept_shapes(image, network, views) if save else []
    kept = [call.empty(*shape, dtype=precision if len(shape) == 4 else None) for shape in shapes]

    for cut in call.passes(image):
        scene = Scene(cut(image), cut(light), alpha, t_min, pad_value)
        call.backend.background(scene.image, pad_value, scene.light, cut(survey))
        if check_range:
            for _, lowest, highest in cut(survey).tolist():
                checks.check_range(lowest, highest)
        schedule = Schedule(call, network, scene, views, precision, [cut(tensor) for tensor in kept])
        schedule.forward(*map(cut, (enhanced, transmission, losses, colour, pooled, winners)))
    return call.returned(
        enhanced.to(dtype), transmission, light, losses, pooled, survey, colour, winners, *kept
    )


def _backward(
    fake: bool,
    denhanced: Tensor | None,
    dtransmission: Tensor | None,
    dlight: Tensor | None,
    dlosses: Tensor | None,
    dpooled: Tensor | None,
    image: Tensor,
    weights: list[Tensor],
    saved: list[Tensor],
    alpha: float,
    t_min: float,
    pad_value: float | None,
    precision: torch.dtype,
    views: int,
    need_image: bool,
) -> list[Tensor]:
    call = Call(image, *weights, denhanced, dtransmission, dlight, dlosses, dpooled, *saved, fake=fake)
    network = _checked_network(call, image, weights, views)
    image = call.native(image)
    images, cells = image.shape[0], (weights[3].shape[0], POOL_CELLS, POOL_CELLS)
    transmission, light, survey, colour_or_empty, winners_or_empty, *kept = (
        tensor.contiguous() for tensor in saved
    )
    colour = None if dlosses is None else colour_or_empty
    winners = None if dpooled is None else winners_or_empty
    check_shapes(
        denhanced=(denhanced, image.shape),
        dtransmission=(dtransmission, (images * views, *image.shape[1:])),
        dlight=(dlight, (images, 3)),
        dlosses=(dlosses, (images, 4)),
        dpooled=(dpooled, (images, *cells)),
        transmission=(transmission, (images * views, *image.shape[1:])),
        light=(light, (images, 3)),
        survey=(survey, (images, 3)),
        colour=(colour, (images, 3)),
        winners=(winners, (images, *cells)),
        **{
            f"kept_{i}": pair
            for i, pair in enumerate(zip(kept, kept_shapes(image, network, views), strict=True))
        },
    )
    sizes = [weight.numel() for weight in weights]
    per_sample = call.empty(images * views, sum(sizes))
    dimage = call.empty(*image.shape) if need_image else None
    dlight = (
        torch.zeros_like(light) if dlight is None else dlight.clone(memory_format=torch.contiguous_format)
    )
    first_views = (
        None if dtransmission is None else dtransmission[::views]
    )  # the second view's is never shown
    cotangents = (call.native(denhanced), first_views, dlosses)

    for cut in call.passes(image):
        scene = Scene(cut(image), cut(light), alpha, t_min, pad_value)
        schedule = Schedule(call, network, scene, views, precision, [cut(tensor) for tensor in kept])
        schedule.backward(
            Cotangents(*map(cut, cotangents)),
            cut(transmission),
            cut(colour),
            cut(dpooled),
            cut(winners),
            Network.of(cut(per_sample).split_with_sizes(sizes, 1)),
            cut(dimage),
            cut(dlight),
        )
        if dimage is not None:
            call.backend.background_backward(scene.image, pad_value, cut(survey), cut(dlight), cut(dimage))
    return call.returned(dimage, sum_samples(per_sample))


_SETTINGS = "float alpha, float t_min, float? pad_value, ScalarType precision, int views"
_forward_op = define(
    f"unit_network(Tensor image, Tensor[] weights, {_SETTINGS}, bool check_range, bool losses, bool pool, "
    "bool show, bool save) -> Tensor[]",
    _forward,
)
_backward_op = define(
    "unit_network_backward(Tensor? denhanced, Tensor? dtransmission, Tensor? dlight, Tensor? dlosses, "
    f"Tensor? dpooled, Tensor image, Tensor[] weights, Tensor[] saved, {_SETTINGS}, "
    "bool need_image) -> Tensor[]",
    _backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    image, weights, *ctx.settings, _, with_losses, with_pool, _, save = inputs
    if not save:
        raise ValueError("the operator needs save=True when a gradient is required")
    _, transmission, light, losses, pooled, *rest = output
    ctx.weight_count = len(weights)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*rest, *([] if with_losses else [losses]), *([] if with_pool else [pooled]))
    ctx.present = (True, True, True, with_losses, with_pool)
    ctx.save_for_backward(image, *weights, transmission, light, *rest)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    image, *tensors = ctx.saved_tensors
    weights, saved = tensors[: ctx.weight_count], tensors[ctx.weight_count :]
    need_image = ctx.needs_input_grad[0]
    incoming = [
        gradient if present else None for gradient, present in zip(gradients, ctx.present, strict=False)
    ]
    dimage, flat = _backward_op(*incoming, image, weights, saved, *ctx.settings, need_image)
    if all(weight.dtype == weights[0].dtype for weight in weights):
        flat = flat.to(weights[0].dtype)  # one cast, where autograd would make one for each
    parts = flat.split_with_sizes([weight.numel() for weight in weights])
    dweights = [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
    return (dimage if need_image else None, dweights, *[None] * 10)


differentiate(_forward_op, _save, _differentiate)


class NetworkOutputs(NamedTuple):
    enhanced: Tensor
    transmission: Tensor | None
    light: Tensor  # [N, 3]
    losses: Tensor | None  # [4], unweighted: t, sp, tv, cc
    pooled: Tensor | None  # [N, C, 7, 7]


def unit_network(
    image: Tensor,
    weights: list[Tensor],
    *,
    alpha: float,
    t_min: float,
    pad_value: float | None,
    check_range: bool,
    views: int,
    losses: bool,
    pool: bool,
    show: bool,
) -> NetworkOutputs:
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (image, *weights))
    precision = checks.exact_dtype(image, *weights)
    enhanced, transmission, light, image_losses, pooled = _forward_op(
        image, weights, alpha, t_min, pad_value, precision, views, check_range, losses, pool, show, save
    )[:5]
    return NetworkOutputs(
        enhanced,
        transmission[::views] if show else None,
        light,
        batch_mean(image_losses) if losses else None,
        pooled if pool else None,
    )
