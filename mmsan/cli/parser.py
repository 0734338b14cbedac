"""The argument parser. Nothing heavy is imported, so that ``--help`` is instant."""

import argparse

import mmsan
from mmsan.cli.commands import data, detect, evaluate, export, setup, train


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of ``mmsan`` and all its subcommands."""
    parser = argparse.ArgumentParser(
        prog="mmsan", description="Object detection with R-FCN, SAN and DisCNN."
    )
    parser.add_argument("--version", action="version", version=f"mmsan {mmsan.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    for module in (detect, train, data, evaluate, export, setup):
        module.add_commands(commands)
    return parser
