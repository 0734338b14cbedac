"""The commands ``demo``, ``download`` and ``env``."""

import argparse
from argparse import Namespace
from pathlib import Path

from mmsan.cli.process import import_models
from mmsan.cli.shared import add_command, print_result


def add_commands(commands: argparse._SubParsersAction) -> None:
    demo = add_command(
        commands,
        "demo",
        run_demo,
        "train and evaluate R-FCN-SAN on generated scenes, and run the pretrained models",
    )
    demo.add_argument("--out", metavar="DIR", help="default: a new directory under work_dirs/")

    download = add_command(
        commands,
        "download",
        run_download,
        "download a standard dataset into the layout that the configs expect",
    )
    download.add_argument("name", choices=["voc", "coco", "stl10"])
    download.add_argument("--out", metavar="DIR", default="data", help="default: data")
    download.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=60,
        help="how long to wait for a server that sends nothing; default: 60",
    )

    add_command(commands, "env", run_env, "show versions, devices and the kernels in use")


def run_demo(args: Namespace) -> None:
    import_models()
    from mmsan.apis import demo

    print("Training R-FCN-SAN from random initialization on generated scenes.", flush=True)
    result = demo.run_demo(Path(args.out) if args.out else None)
    print_result(
        result.metrics,
        f"Checkpoint: {result.checkpoint}\nVisualizations: {result.visualization_directory}",
    )
    print("\nThe pretrained models, on matplotlib's portrait of Grace Hopper:")
    for name, summary in result.pretrained_summaries.items():
        print(f"  {name}: {summary}")


def run_download(args: Namespace) -> None:
    from mmsan import apis

    apis.download(args.name, args.out, args.timeout)
    print(f"Ready in {args.out}. The files in {Path(args.out, 'archives')} can be deleted.")


def run_env(args: Namespace) -> None:
    import_models()
    from mmsan.apis.environment import describe_environment

    for name, value in describe_environment().items():
        print(f"{name:<27}{value}")
