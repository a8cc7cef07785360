"""The --weights option of enhance and export."""

import argparse
from pathlib import Path

from unitfast import UnitModule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="W",
        help="a weight file, or a trained detector's checkpoint (default: the shipped weights)",
    )
    parser.add_argument(
        "--channel-order", choices=("rgb", "bgr"), help="what W was trained on, if it does not say"
    )


def load(arguments: argparse.Namespace) -> UnitModule:
    if arguments.weights is None:
        return UnitModule.pretrained()
    return UnitModule.from_checkpoint(arguments.weights, arguments.channel_order)
