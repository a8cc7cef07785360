"""Trains or evaluates an MMDetection or MMYOLO config with the fused UnitModule.

For several GPUs, start it with torchrun. Checkpoints are pickles: load only those you trust.
"""

import argparse
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import stand_ins
from mmengine.config import Config, DictAction
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner, find_latest_checkpoint


class RequireAllWeights(Hook):
    """mmengine only warns of weights that a checkpoint lacks, and would score their random start."""

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        stored = checkpoint.get("state_dict", checkpoint)
        shapes = {name.removeprefix("module."): tensor.shape for name, tensor in stored.items()}
        wrong = [name for name, weight in model.named_parameters() if shapes.get(name) != weight.shape]
        if wrong:
            raise ValueError(
                f"the checkpoint does not fit this config: {len(wrong)} weights are missing or have "
                f"another shape, the first being {wrong[0]}"
            )


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--data-root", type=Path, help="replaces the data folder that the config names")
    parser.add_argument("--work-dir", help="for logs and checkpoints (default: runs/ and the config's name)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="CHECKPOINT",
        help="continue from this checkpoint, or from the work folder's latest",
    )
    action.add_argument("--test", metavar="CHECKPOINT", help="evaluate this checkpoint and do not train")
    parser.add_argument("--amp", action="store_true", help="train in mixed precision (needs a GPU)")
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action=DictAction,
        default={},
        metavar="KEY=VALUE",
        help="config overrides",
    )
    return parser.parse_args(argv)


def move_data(config: Config, root: Path) -> None:
    if not root.is_dir():
        raise SystemExit(f"--data-root {root} is not a folder")
    for split in ("train", "val", "test"):
        if not (loader := config.get(f"{split}_dataloader")):
            continue
        dataset = loader.dataset
        while "dataset" in dataset:  # a wrapper such as RepeatDataset
            dataset = dataset.dataset
        if not dataset.get("data_root"):
            raise SystemExit(f"--data-root cannot move {split}_dataloader: its dataset has no data_root")
        old_root, dataset.data_root = dataset.data_root, str(root)
        evaluators = config.get(f"{split}_evaluator") or []
        for evaluator in evaluators if isinstance(evaluators, list) else [evaluators]:
            if (labels := evaluator.get("ann_file")) and Path(labels).is_relative_to(old_root):
                evaluator.ann_file = str(root / Path(labels).relative_to(old_root))


def read_config(args: argparse.Namespace) -> Config:
    if not args.config.is_file():
        raise SystemExit(f"there is no config file {args.config}")
    config = Config.fromfile(args.config)
    config.merge_from_dict(args.cfg_options)
    if args.data_root:
        move_data(config, args.data_root)
    config.work_dir = args.work_dir or config.get("work_dir") or str(Path("runs", args.config.stem))
    if "LOCAL_RANK" in os.environ:  # set by torchrun
        config.launcher = "pytorch"
    if args.amp:
        config.optim_wrapper.type = "AmpOptimWrapper"
    if args.test:
        config.resume, config.load_from = False, args.test
    elif args.resume:
        config.resume = True
        config.load_from = find_latest_checkpoint(config.work_dir) if args.resume is True else args.resume
        if not config.load_from:
            raise SystemExit(f"{config.work_dir} holds no checkpoint to resume from")
    elif not config.get("resume") and any(Path(config.work_dir).glob("*.pth")):
        raise SystemExit(
            f"{config.work_dir} holds checkpoints that a new run would overwrite: "
            "pass --resume or another --work-dir"
        )
    return config


def register_types() -> None:
    stand_ins.install()
    import_module("unitfast.integrations.mmdet")  # so a config needs no custom_imports here


def main(argv: Sequence[str] | None = None) -> Runner:
    args = parse_arguments(argv)
    # mmengine pickles its log into each checkpoint, which torch.load refuses by default.
    os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    register_types()
    runner = Runner.from_cfg(read_config(args))
    if args.test or args.resume:
        runner.register_hook(RequireAllWeights(), "HIGHEST")
    if args.test:
        runner.test()
    else:
        runner.train()
    return runner


if __name__ == "__main__":
    main()
