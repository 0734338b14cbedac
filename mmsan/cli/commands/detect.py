"""The command ``detect``."""

import argparse
import itertools
import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from mmsan.cli.process import import_models
from mmsan.cli.shared import add_command, add_model_arguments
from mmsan.utils.errors import Terminated, UserError

_MAX_LISTED_CLASSES = 10


def add_commands(commands: argparse._SubParsersAction) -> None:
    """Add ``detect`` to the subcommands."""
    parser = add_command(
        commands, "detect", run_detect, "detect and draw objects in images, videos or a stream"
    )
    add_model_arguments(
        parser, "a pretrained model's name, a checkpoint, an ONNX file, or DisCNNs joined by commas"
    )
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help="images, videos and directories of them; or one camera index or stream URL",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="the output directory; default: a new work_dirs/detectN"
    )
    parser.add_argument(
        "--classes", metavar="NAME", nargs="+", help="keep only these classes, by name or index"
    )
    parser.add_argument(
        "--image-size",
        metavar="N",
        type=int,
        help="resize each image's long side to N pixels; default: as in training",
    )
    parser.add_argument(
        "--tile",
        metavar="SIZE",
        type=int,
        help="detect small objects in large images, in overlapping tiles of SIZE pixels; "
        "default: the model's, if any; 0 for none",
    )
    parser.add_argument(
        "--frame-stride", metavar="N", type=int, default=1, help="process every N-th video frame"
    )
    parser.add_argument(
        "--no-images", action="store_true", help="write no visualizations or annotated videos"
    )
    parser.add_argument(
        "--format",
        choices=("coco", "yolo", "voc", "csv"),
        default="coco",
        help="also write labels in this format; default: only COCO's detections.json",
    )
    parser.add_argument(
        "--config",
        metavar="CONFIG",
        help="build the model from this config, for a checkpoint that uses your own Python classes",
    )


def run_detect(args: Namespace) -> None:
    """Validate the arguments, then load the model, run it and print a summary."""
    from mmsan.apis.detection import DetectionJob
    from mmsan.apis.loading import is_export, load, validate_load_arguments

    options = {name: getattr(args, name) for name in ("threshold", "tile", "image_size", "config")}
    sources = validate_load_arguments(args.model, **options)
    directories = (Path("work_dirs", f"detect{number}") for number in itertools.count(1))
    out = args.out or next(itertools.filterfalse(Path.exists, directories))
    job = DetectionJob(args.inputs, out, args.frame_stride, not args.no_images, args.format)
    if not is_export(sources[0]):
        import_models()
    detector = load(args.model, args.device, windows=args.windows, **options)
    try:
        with _raise_on_sigterm():
            result = job.run(detector, args.classes)
    except KeyboardInterrupt:
        print(f"The finished results are in {out}")
        raise
    if result.images:
        thresholds = ", ".join(dict.fromkeys(f"{value:.3g}" for value in detector.thresholds))
        print(f"Images: {result.images}. Objects scoring at least {thresholds}: {result.boxes}.")
        for name, count in itertools.islice(result.drawn.items(), _MAX_LISTED_CLASSES):
            print(f"  {name}: {count}")
        if len(result.drawn) > _MAX_LISTED_CLASSES:
            print(f"  and {len(result.drawn) - _MAX_LISTED_CLASSES} more classes")
        print(f"Results: {out}")
    if result.failures:
        raise UserError("\n  ".join(["These inputs could not be read:", *result.failures]))


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """Make SIGTERM unwind the stack as Ctrl-C does, so that the output files are completed."""

    def raise_terminated(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A repeated signal must not interrupt that.
        raise Terminated

    previous_handler = signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
