"""The commands ``train`` and ``test``."""

import argparse
import math
import os
import re
import shlex
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from mmsan.cli.process import import_models
from mmsan.cli.shared import (
    AMP_HELP,
    DATA_HELP,
    add_cfg_options_argument,
    add_command,
    add_device_argument,
    parse_cfg_options,
    print_result,
)
from mmsan.config.paths import (
    find_builtin_config,
    require_checkpoint,
    require_json_path,
    resolve_config_path,
)
from mmsan.utils.errors import UserError

_CONFIG_HELP = "a file, or a built-in name such as san/rfcn_r101_voc"
_TRAIN_OPTIONS = (
    *("config", "data", "work_dir", "resume", "amp", "launcher", "start_from", "device"),
    *("epochs", "batch_size", "image_size", "lr", "seed", "max_minutes", "auto_scale_lr"),
    *("positive", "negatives", "hard_negatives"),
)
_TEST_OPTIONS = (
    *("config", "checkpoint", "data", "out", "launcher"),
    *("show_dir", "work_dir", "tta", "device"),
)


def add_commands(commands: argparse._SubParsersAction) -> None:
    """Add ``train`` and ``test`` to the ``mmsan`` parser."""
    _add_train_arguments(add_command(commands, "train", run_train, "train a detector"))
    _add_test_arguments(add_command(commands, "test", run_test, "evaluate on the test split"))


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    config_help = f"{_CONFIG_HELP}; default: that of --from, or else a recipe for the device"
    add("config", metavar="CONFIG", nargs="?", help=config_help)
    _add_run_arguments(parser)
    add(
        "--from",
        dest="start_from",
        metavar="MODEL",
        help="a checkpoint or pretrained model to fine-tune",
    )
    add("--work-dir", metavar="DIR", help="for checkpoints and logs; default: under work_dirs/")
    add(
        "--resume",
        metavar="CHECKPOINT",
        nargs="?",
        const=True,
        default=False,
        help="continue a run; default: from last.pth in the work directory",
    )
    count, number = _create_range_parser(int, 1), _create_range_parser(float, math.ulp(0))
    add("--epochs", metavar="N", type=count, help="the schedule is rescaled to this length")
    add("--batch-size", metavar="N", type=count, help="images per iteration and process")
    add("--image-size", metavar="N", type=count, help="the long side of a resized image")
    add("--lr", metavar="LR", type=number, help="the learning rate at the actual batch size")
    add("--seed", metavar="N", type=_create_range_parser(int, 0), help="default: 0")
    add("--max-minutes", metavar="M", type=number, help="then stop, evaluate and save")
    add("--amp", action="store_true", help=AMP_HELP)
    add("--auto-scale-lr", action="store_true", help="enable the config's auto_scale_lr")
    add = parser.add_argument_group("for DisCNN").add_argument
    add("--positive", metavar="NAME", help="the class to detect")
    add("--negatives", metavar="NAME", nargs="+", help="the classes to distinguish it from")
    add("--hard-negatives", metavar="DIR", help="images without the object, to mine")


def _add_test_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", nargs="?", help=f"{_CONFIG_HELP}; default: that of MODEL")
    add("checkpoint", metavar="MODEL", help="a checkpoint or a pretrained model")
    _add_run_arguments(parser)
    add("--out", metavar="FILE", help="also write the detections, as COCO JSON")
    add("--show-dir", metavar="DIR", help="also write the images with their detections drawn")
    add("--work-dir", metavar="DIR", help="keep the log and test_metrics.json here")
    add("--tta", action="store_true", help="test-time augmentation; default: a horizontal flip")


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="DIR", help=f"{DATA_HELP}. For DisCNN also class directories or STL-10"
    )
    add_device_argument(parser)
    add_cfg_options_argument(parser)
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        default="none",
        help="how several processes were started; pytorch means torchrun",
    )
    parser.add_argument(
        "--local-rank", "--local_rank", metavar="N", type=int, help="set by the launcher"
    )


def _create_range_parser(number_type: type, minimum: float) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        if not minimum <= (value := number_type(text)) < 2**32:
            bound = ">= 0" if minimum == 0 else "> 0"
            raise argparse.ArgumentTypeError(f"must be {bound} and < 2**32, got {text}")
        return value

    parse_number.__name__ = number_type.__name__  # For argparse's "invalid int value".
    return parse_number


def run_train(args: Namespace) -> None:
    """Check the arguments without PyTorch, train, and print the result."""
    if isinstance(args.resume, str) and args.config is None and _is_config(args.resume):
        args.config, args.resume = args.resume, True  # `--resume CONFIG`
    if args.config is None and args.data is None and not args.resume:
        raise UserError("Pass --data DIR to train on your data, or a CONFIG.")
    for model in (args.start_from, args.resume):
        if isinstance(model, str):
            require_checkpoint(model)
    _require_path("--hard-negatives", args.hard_negatives)
    _check_run_arguments(args)
    import_models()
    from mmsan import apis

    arguments = {name: getattr(args, name) for name in _TRAIN_OPTIONS}
    checkpoint, metrics = apis.train(**arguments, options=parse_cfg_options(args))
    commands = "\n      ".join(_list_next_commands(args, checkpoint))
    print_result(
        metrics, f"Checkpoint: {checkpoint}\nPlots and logs: {checkpoint.parent}\nNext: {commands}"
    )


def _list_next_commands(args: Namespace, checkpoint: Path) -> list[str]:
    from mmengine.dist import is_main_process

    from mmsan.checkpoint.io import read_checkpoint
    from mmsan.config.family import get_family

    if not is_main_process():  # It prints nothing, and the checkpoint may not be written yet.
        return []
    model, commands = str(checkpoint), []
    config = read_checkpoint(checkpoint, memory_map=True).config or {}
    if args.data is None:
        arguments = [args.config, model] if args.config else [model, "--data", "DIR"]
        commands.append(["test", *arguments])
    elif get_family(config["model"]).can_test(Path(args.data)):
        commands.append(["test", model, "--data", args.data])
    commands.append(["detect", model, "IMAGES", "--out", "detections"])
    return [shlex.join(["mmsan", *command]) for command in commands]


def run_test(args: Namespace) -> None:
    """Check the arguments without PyTorch, evaluate, and print the metrics."""
    if args.config is None and _is_config(args.checkpoint):
        raise UserError(f"{args.checkpoint} is a config. Pass a checkpoint after it.")
    _check_run_arguments(args)
    require_checkpoint(args.checkpoint)
    if args.out is not None:
        require_json_path(args.out)
    import_models()
    from mmsan import apis

    arguments = {name: getattr(args, name) for name in _TEST_OPTIONS}
    metrics = apis.evaluate(**arguments, options=parse_cfg_options(args))
    outputs = {"Detections": args.out, "Images": args.show_dir, "Log and metrics": args.work_dir}
    print_result(metrics, "\n".join(f"{name}: {path}" for name, path in outputs.items() if path))


def _is_config(text: str) -> bool:
    return text.endswith(".py") or find_builtin_config(text) is not None


def _check_run_arguments(args: Namespace) -> None:
    if args.config is not None:
        resolve_config_path(args.config)
    _require_path("--data", args.data)
    if args.work_dir is not None and Path(args.work_dir).is_file():
        raise UserError(f"--work-dir must be a directory, and {args.work_dir} is a file.")
    if args.device is not None and not re.fullmatch(r"[a-z]+(:\d+)?", args.device):
        raise UserError(f"--device must be a name such as cpu or cuda:1, got {args.device!r}.")
    if args.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))


def _require_path(option: str, path: str | None) -> None:
    if path is not None and not Path(path).exists():
        raise UserError(f"{option}: there is no file or directory {path}.")
