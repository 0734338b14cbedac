"""The commands ``check``, ``convert``, ``browse`` and ``label``."""

import argparse
import json
import shlex
from argparse import Namespace

from mmsan import apis
from mmsan.cli.shared import DATA_HELP, add_command, add_device_argument
from mmsan.cli.tables import format_check_report
from mmsan.utils.errors import UserError


def add_commands(commands: argparse._SubParsersAction) -> None:
    """Add the four commands to the ``mmsan`` parser."""
    check = add_command(commands, "check", run_check, "count a dataset and list its problems")
    check.add_argument("data", metavar="DATA", help=DATA_HELP)
    check.add_argument("--json", action="store_true", help="print one JSON object")

    convert = add_command(
        commands, "convert", run_convert, "write a dataset in another annotation format"
    )
    convert.add_argument("data", metavar="DATA", help=DATA_HELP)
    convert.add_argument("--to", metavar="FORMAT", required=True, help="coco, yolo or voc")
    convert.add_argument("--out", metavar="DIR", required=True, help="a new or empty directory")

    browse = add_command(
        commands, "browse", run_browse, "draw contact sheets of a dataset's ground truth"
    )
    browse.add_argument("data", metavar="DATA", help=DATA_HELP)
    browse.add_argument("--out", metavar="DIR", required=True, help="the directory for the sheets")
    browse.add_argument(
        "--config", metavar="CONFIG", help="show the training images after its augmentation"
    )
    browse.add_argument(
        "--max-images",
        metavar="N",
        type=int,
        default=200,
        help="draw a fixed random sample of N images from each split; 0 for all; default: 200",
    )

    label = add_command(commands, "label", run_label, "generate boxes from image-level labels")
    label.add_argument(
        "data",
        metavar="DATA",
        help="class directories, a CSV of image tags, or a dataset whose boxes are then unused",
    )
    label.add_argument("--out", metavar="FILE.json", required=True, help="the COCO file to write")
    label.add_argument(
        "--classes",
        metavar="NAME",
        nargs="+",
        help="label only these; default: all, except names such as background or no_car",
    )
    add_device_argument(label)


def run_check(args: Namespace) -> None:
    """Print the report, and raise ``UserError`` if it has a fatal problem."""
    report = apis.check(args.data)
    print(json.dumps(report) if args.json else format_check_report(report))
    if examples := [problem["example"] for problem in report["problems"] if problem["fatal"]]:
        raise UserError(f"This data cannot be used as it is. {examples[0]}")


def run_convert(args: Namespace) -> None:
    """Convert the dataset, and print where it is."""
    print(f"Wrote {apis.convert(args.data, args.to, args.out)}.")


def run_browse(args: Namespace) -> None:
    """Draw the contact sheets, and print their paths."""
    print(*apis.browse(args.data, args.out, args.config, args.max_images), sep="\n")


def run_label(args: Namespace) -> None:
    """Generate the boxes, and print the command that trains on them."""
    path = apis.label(args.data, args.out, args.classes, args.device)
    print(f"Wrote {path}. To train on it: mmsan train --data {shlex.quote(str(path))}")
