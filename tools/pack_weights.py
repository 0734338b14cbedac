"""Pack a trained checkpoint for publication, with its config name, metrics and license terms.

The packed weights are also decoded again, to unpacked.pth beside CHECKPOINT. That file computes
what users get and needs no download, so metrics can be measured on it anywhere.
"""

import argparse
import copy
import json
from dataclasses import replace
from pathlib import Path

from mmsan import apis
from mmsan.checkpoint.io import read_checkpoint, write_checkpoint
from mmsan.utils.memory import keep_freed_memory


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="the built-in config that trained the model")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path, help="the model card must be beside it, with '## Terms'")
    parser.add_argument("--threshold", type=float, required=True, help="chosen on held-out images")
    parser.add_argument(
        "--source-file", type=Path, help="a local copy of the backbone's Hub file, for offline use"
    )
    metrics_source = parser.add_mutually_exclusive_group()
    metrics_source.add_argument("--data", help="the dataset whose test split is evaluated")
    metrics_source.add_argument(
        "--metrics", type=Path, help="a JSON object of metrics to store, instead of evaluating"
    )
    args = parser.parse_args()
    card = args.out.with_suffix(".md")
    card_text = card.read_text(encoding="utf-8") if card.is_file() else ""
    args.terms = card_text.partition("## Terms")[2].strip()
    if not args.terms:
        parser.error(f"the model card {card} must exist and have a section '## Terms'")
    return args


def main() -> None:
    args = parse_arguments()
    keep_freed_memory()
    metrics = json.loads(args.metrics.read_bytes()) if args.metrics else None
    repository = apis.load_config(args.config).model.backbone.weights
    checkpoint = read_checkpoint(args.checkpoint)
    config = copy.deepcopy(dict(checkpoint.config or {}))
    config["model"]["backbone"]["weights"] = repository  # Training may have used a local copy.
    about = {"recipe": args.config, "threshold": args.threshold, "terms": args.terms}
    checkpoint = replace(checkpoint, config=config, training=None, about=about)

    unpacked_path = args.checkpoint.with_name("unpacked.pth")
    write_checkpoint(unpacked_path, checkpoint, repository, args.source_file)
    write_checkpoint(unpacked_path, read_checkpoint(unpacked_path, source_file=args.source_file))
    if metrics is None:
        detections_path = unpacked_path.with_name("test.json")
        metrics = apis.evaluate(args.config, unpacked_path, args.data, detections_path)

    checkpoint = replace(checkpoint, about=about | {"figures": metrics})
    write_checkpoint(args.out, checkpoint, repository, args.source_file)
    print(json.dumps(metrics, indent=2))
    print(f"{args.out}: {args.out.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
