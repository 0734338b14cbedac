"""The commands ``eval``, ``analyze`` and ``study``.

Arguments have the names of the API's parameters, whose defaults apply.
"""

import argparse
import json
from argparse import Namespace
from typing import Any

from mmsan import apis
from mmsan.apis.analysis.arguments import (
    DEFAULT_FACTORS,
    RESNET_DEPTHS,
    find_reference_indices,
    validate_arguments,
    validate_cam_weights,
    validate_study_configs,
)
from mmsan.cli.process import import_models
from mmsan.cli.shared import (
    AMP_HELP,
    DATA_HELP,
    add_cfg_options_argument,
    add_command,
    add_device_argument,
    add_model_arguments,
    parse_cfg_options,
)
from mmsan.config.paths import require_checkpoint, resolve_config_path
from mmsan.evaluation.tables import format_ap_table


def add_commands(commands: argparse._SubParsersAction) -> None:
    """Add the three commands to the top-level parser."""
    parser = add_command(commands, "eval", run_eval, "evaluate a detections file")
    _add_file_arguments(parser)
    parser.add_argument("--protocol", choices=["voc07", "voc12", "coco"], required=True)
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    summary = "plot a detector's errors, or the papers' analyses"
    _add_analyses(add_command(commands, "analyze", run_analyze, summary))

    summary = "train several configs with several seeds, and compare them"
    parser = add_command(commands, "study", run_study, summary)
    parser.add_argument(
        "configs", metavar="CONFIG", nargs="+", help="the baseline, then the others"
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="for the runs and the results")
    parser.add_argument(
        "--against",
        metavar="CONFIG",
        nargs="+",
        help="also compare each of these configs with the ones that follow it",
    )
    parser.add_argument("--data", metavar="DIR", help=DATA_HELP)
    parser.add_argument("--seeds", metavar="N", type=int, help="runs of each config; default: 3")
    _add_subset_argument(parser, "test images for RMSE and --factors; default: 500")
    _add_factors_argument(parser)
    parser.add_argument("--amp", action="store_true", help=AMP_HELP)
    add_cfg_options_argument(parser)


def _add_analyses(analyze_parser: argparse.ArgumentParser) -> None:
    analyses = analyze_parser.add_subparsers(dest="analysis", required=True, metavar="ANALYSIS")

    def add_analysis(name: str, summary: str) -> argparse.ArgumentParser:
        parser = analyses.add_parser(name, help=summary, description=summary)
        parser.add_argument("--out", metavar="DIR", required=True, help="for the plots and JSON")
        return parser

    summary = "precision-recall curves, the best threshold, the confusion matrix, the worst images"
    _add_file_arguments(add_analysis("errors", summary))

    cam = add_analysis("cam", "which channels respond at which image size (SAN's Fig. 2)")
    cam.add_argument(
        "model", metavar="MODEL", help="a checkpoint, or an ImageNet ResNet such as resnet50"
    )
    cam.add_argument("inputs", metavar="INPUT", nargs="+", help="images, or directories of them")
    cam.add_argument("--weights", metavar="W", help="a ResNet's weights: a file or a Hub name")
    add_device_argument(cam)

    rmse = add_analysis(
        "rmse", "the features' distance from the reference size, with and without SAN"
    )
    rmse.add_argument("model", metavar="MODEL", help="a checkpoint with SAN")
    robustness = add_analysis("robustness", "mAP by input size and by object size")
    robustness.add_argument("models", metavar="MODEL", nargs="+", help="checkpoints")
    _add_factors_argument(robustness)
    for parser in (rmse, robustness):
        parser.add_argument("--data", metavar="DIR", required=True, help=DATA_HELP)
        parser.add_argument("--split", metavar="S", help="default: the test split")
        _add_subset_argument(parser, "the size of a seeded subset; default: 300")
        add_device_argument(parser)

    scales = add_analysis("scales", "object sizes by class, and suggested partitions for SAN")
    scales.add_argument("data", metavar="DATA", help=DATA_HELP)
    scales.add_argument("--split", metavar="S", help="default: trainval, or else train")
    scales.add_argument(
        "--config", help="resize images as this config does; default: short side 600"
    )

    patches = add_analysis("patches", "a DisCNN's ranked patches, windows, boxes and heat map")
    add_model_arguments(patches, "a DisCNN checkpoint, or discnn-car")
    patches.add_argument("image", metavar="IMAGE")
    patches.add_argument(
        "--sizes",
        metavar="SIDE",
        nargs="+",
        type=float,
        help="the window sides whose patches are ranked; default: three, from the image size",
    )


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("truth", metavar="GROUND_TRUTH", help=DATA_HELP)
    parser.add_argument(
        "detections", metavar="DETECTIONS", help="a COCO file with scores, or a COCO results list"
    )
    parser.add_argument("--split", metavar="S", help="default: the one that the detections cover")


def _add_subset_argument(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument("--images", metavar="N", type=int, help=f"{description}; 0 means all")


def _add_factors_argument(parser: argparse.ArgumentParser) -> None:
    description = f"multiply the input size; default: {' '.join(map(str, DEFAULT_FACTORS))}"
    parser.add_argument("--factors", metavar="F", nargs="+", type=float, help=description)


def run_eval(args: Namespace) -> None:
    """Print the metrics of a detections file."""
    result = apis.score_file(args.truth, args.detections, args.protocol, args.split)
    if args.json:
        print(json.dumps(result))
        return
    print(f"Evaluating on {result.pop('split')}: {result.pop('images')} images.")
    protocol = result.pop("protocol")
    print(format_ap_table({f"{protocol}/{name}": value for name, value in result.items()}), end="")


def run_analyze(args: Namespace) -> None:
    """Run an analysis, which logs its finding, and print the files that it wrote."""
    arguments = _collect_arguments(args)
    if args.analysis != "errors":
        import_models()
    if args.analysis == "patches":
        detector = apis.load(args.model, args.device, args.threshold, args.windows)
        paths = apis.analyze_patches(detector, args.image, args.out, args.sizes)
    else:
        paths = getattr(apis, f"analyze_{args.analysis}")(**arguments)
    print(*paths, sep="\n")


def run_study(args: Namespace) -> None:
    """Run a study, and print its tables and files."""
    validate_study_configs(args.configs)
    find_reference_indices(args.configs, args.against or ())
    arguments = _collect_arguments(args)
    import_models()
    result = apis.study(**arguments, options=parse_cfg_options(args))
    print(result.tables, *result.files, sep="\n")


def _collect_arguments(args: Namespace) -> dict[str, Any]:
    """Return the API's arguments that were given, after the checks that need no PyTorch."""
    excluded = ("command", "run", "analysis", "cfg_options")
    given = {
        key: value for key, value in vars(args).items() if value is not None and key not in excluded
    }
    paths = [*map(given.get, ("data", "truth", "detections", "image")), *given.get("inputs", ())]
    validate_arguments(args.out, paths, *map(given.get, ("images", "factors", "seeds")))
    models = [given["model"]] if "model" in given else given.get("models", [])
    if given.get("inputs"):
        validate_cam_weights(args.model, args.weights)
        models = [model for model in models if model not in RESNET_DEPTHS]
    for model in models:
        require_checkpoint(model)
    for config in [given["config"]] if "config" in given else given.get("configs", []):
        resolve_config_path(config)
    return given
