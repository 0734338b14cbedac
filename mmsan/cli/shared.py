"""Arguments and output that several commands share."""

import argparse
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from mmsan.evaluation.tables import format_ap_table

DATA_HELP = (
    "a directory of images with VOC, COCO, YOLO, KITTI, CVAT, LabelMe or CSV labels; "
    "or one annotation file or data.yaml"
)
AMP_HELP = "mixed precision, on a GPU or on a CPU with bfloat16"


def add_command(
    commands: argparse._SubParsersAction, name: str, run: Callable[[Namespace], None], summary: str
) -> argparse.ArgumentParser:
    """Add a subcommand that calls ``run`` with its parsed arguments."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    return parser


def add_model_arguments(parser: argparse.ArgumentParser, models: str) -> None:
    """Add ``MODEL``, whose help text is ``models``, and the options for loading it."""
    parser.add_argument("model", metavar="MODEL", help=models)
    parser.add_argument(
        "--threshold",
        metavar="T",
        type=float,
        help="the lowest score drawn; default: the model's stored threshold, or 0.5",
    )
    parser.add_argument(
        "--windows",
        metavar=("MAX", "MIN"),
        nargs=2,
        type=float,
        help="the range of a DisCNN's window sides, in pixels",
    )
    add_device_argument(parser)


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    """Add ``--device``."""
    parser.add_argument(
        "--device", metavar="D", help="such as cpu or cuda:1; default: a GPU if there is one"
    )


def add_cfg_options_argument(parser: argparse.ArgumentParser) -> None:
    """Add ``--cfg-options``, whose values ``parse_cfg_options`` converts."""
    parser.add_argument(
        "--cfg-options",
        metavar="K=V",
        nargs="+",
        action="extend",
        default=[],
        type=_validate_cfg_option,
        help="override config settings, such as train_dataloader.batch_size=4",
    )


def _validate_cfg_option(text: str) -> str:
    if "=" not in text[1:]:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return text


def parse_cfg_options(args: Namespace) -> dict[str, Any]:
    """Convert ``--cfg-options`` to values by dotted key, with mmengine's syntax."""
    from mmengine.config import DictAction

    parsed = Namespace()
    DictAction([], "options")(None, parsed, args.cfg_options)
    return parsed.options


def print_result(metrics: dict[str, float], message: str) -> None:
    """Print ``metrics`` and ``message`` on rank 0, and leave the process group."""
    from mmengine.dist import is_main_process
    from torch import distributed

    if is_main_process():
        print(((format_ap_table(metrics) if metrics else "") + message).rstrip())
    if distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()
