"""The command ``export``."""

import argparse
from argparse import Namespace
from pathlib import Path

from mmsan.cli.process import import_models
from mmsan.cli.shared import add_command


def add_commands(commands: argparse._SubParsersAction) -> None:
    """Add ``export`` to the parser's subcommands."""
    export = add_command(
        commands, "export", run_export, "write an ONNX file that runs without PyTorch"
    )
    export.add_argument("model", metavar="MODEL", help="a checkpoint, or a pretrained model's name")
    export.add_argument(
        "--out",
        metavar="FILE",
        type=Path,
        required=True,
        help="ends in .onnx; or in .pth, for a checkpoint without training state",
    )
    export.add_argument("--int8", action="store_true", help="int8 quantization, for OpenVINO")
    export.add_argument(
        "--data", metavar="DIR", help="for --int8: a dataset or images to calibrate on"
    )
    export.add_argument(
        "--image-size",
        metavar="N",
        type=int,
        help="resize each image's long side to N pixels (default: as the model's config does)",
    )


def run_export(args: Namespace) -> None:
    """Export the model, and print the file's path."""
    from mmsan.apis.exporting import export, validate_export_arguments

    arguments = (args.model, args.out, args.int8, args.data, args.image_size)
    validate_export_arguments(*arguments)
    import_models()
    print(export(*arguments))
