"""The flat list of parameters that crosses the operator, given its structure again."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

CHANNELS = (16, 32, 64)
KERNEL_SIZES = (3, 5, 7, 9, 11, 13)
# How many tensors each part has.
_STEMS, _BLOCK, _HEAD, _PREDICTOR = 6, 14, 5, 8


class Layer(NamedTuple):
    weight: Tensor
    gamma: Tensor
    beta: Tensor


class Block(NamedTuple):
    first: Layer
    large: Layer
    small: Layer
    last: Layer
    norm: Layer  # has no convolution; its `weight` is `gamma` again


class Network(NamedTuple):
    """The parameters, or their gradients."""

    image_stem: Layer
    stem: Layer
    blocks: list[Block]
    head: Layer
    tail_weight: Tensor
    tail_bias: Tensor
    predictor_weights: list[Tensor]  # matrices; none while its loss is off
    predictor_biases: list[Tensor]

    @classmethod
    def of(cls, tensors: Sequence[Tensor], with_predictor: bool) -> "Network":
        """From the tensors in state-dict order."""

        def layer(at: int) -> Layer:
            return Layer(*tensors[at : at + 3])

        end = len(tensors) - _PREDICTOR * with_predictor
        blocks = [
            Block(
                layer(at),
                layer(at + 3),
                layer(at + 6),
                layer(at + 9),
                Layer(tensors[at + 12], *tensors[at + 12 : at + 14]),
            )
            for at in range(_STEMS, end - _HEAD, _BLOCK)
        ]
        matrices = [weight.flatten(1) for weight in tensors[end::2]]
        return cls(
            layer(0),
            layer(3),
            blocks,
            layer(end - _HEAD),
            tensors[end - 2],
            tensors[end - 1],
            matrices,
            list(tensors[end + 1 :: 2]),
        )


def check_sizes(stem_channels: Sequence[int], large_kernels: Sequence[int]) -> None:
    if not (set(stem_channels) <= set(CHANNELS) and set(large_kernels) <= set(KERNEL_SIZES)):
        raise ValueError(
            "the fused kernels cover 16, 32 or 64 channels and odd kernels from 3 to 13, got "
            f"stem_channels={tuple(stem_channels)} and large_kernels={tuple(large_kernels)}; "
            "backend='reference' runs other sizes"
        )


@functools.cache
def _shapes(
    first: int, channels: int, kernels: tuple[int, ...], with_predictor: bool
) -> list[tuple[int, ...]]:
    check_sizes((first, channels), kernels)
    norm, pointwise = [(channels,)] * 2, (channels, channels, 1, 1)
    shapes = [(first, 3, 3, 3), (first,), (first,), (channels, first, 3, 3), *norm]
    for size in kernels:
        shapes += [pointwise, *norm, (channels, 1, size, size), *norm, (channels, 1, 3, 3), *norm]
        shapes += [pointwise, *norm, *norm]
    shapes += [(channels, channels, 3, 3), *norm, (3, channels, 3, 3), (3,)]
    predictor = [(3, channels, 1, 1), (3,), (32, 49), (32,), (16, 32), (16,), (1, 16), (1,)]
    return shapes + predictor * with_predictor


def check_weights(weights: Sequence[Tensor], with_predictor: bool, views: int) -> tuple[int, int]:
    """Returns the numbers of channels and of blocks."""
    blocks, spare = divmod(len(weights) - _STEMS - _HEAD - _PREDICTOR * with_predictor, _BLOCK)
    if views not in (1, 2):
        raise ValueError(f"the operator takes 1 or 2 views, got {views}")
    if blocks < 1 or spare:
        raise ValueError(
            f"the kernels need a UnitModule's layers as it builds them, but got {len(weights)} parameters; "
            "backend='reference' runs other layers"
        )
    kernels = tuple(int(weights[_STEMS + _BLOCK * block + 3].shape[-1]) for block in range(blocks))
    shapes = _shapes(int(weights[0].shape[0]), int(weights[3].shape[0]), kernels, with_predictor)
    if (given := [weight.shape for weight in weights]) != shapes:
        index = next(index for index, shape in enumerate(shapes) if given[index] != shape)
        raise ValueError(f"parameter {index} must have shape {shapes[index]}, got {tuple(given[index])}")
    return weights[3].shape[0], blocks
