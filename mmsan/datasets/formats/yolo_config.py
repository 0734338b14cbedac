"""The ``data.yaml`` of a YOLO dataset: its class names, and the paths of its splits."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mmsan.datasets.formats.parsing import read_text, wrap_parse_errors
from mmsan.datasets.name_index import is_container_name
from mmsan.datasets.split_names import parse_split_name
from mmsan.utils.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
MAX_YAML_BYTES = 8 * 2**20
_DATASET_KEY = re.compile(r"""(^|[{,] *)["']?names["']? *:|^ *"names" *:|^train *: *[^\s#]""", re.M)


class YoloConfig(NamedTuple):
    """A parsed ``data.yaml``.

    Attributes:
        names: Class index -> name.
        splits: Split -> its image directories and lists, as stated.
        base: The directory that those paths are relative to.
        has_keypoints: Whether the values after a box are keypoints instead of a polygon.
    """

    path: Path
    names: dict[str, str]
    splits: dict[str, list[str]]
    base: Path
    has_keypoints: bool

    def resolve_path(self, stated: str) -> Path | None:
        """Find a split's directory or list, also if the dataset has been moved.

        Leading components are dropped until the rest exists below ``base``. That covers Roboflow's
        ``../train/images`` and the absolute paths of another machine.
        """
        parts = [part for part in stated.replace("\\", "/").split("/") if part not in ("", ".")]
        candidates = [
            self.base.joinpath(*parts[start:])
            for start in range(len(parts))
            if ".." not in parts[start:]
        ]
        if len(parts) > 1 and is_container_name(parts[-1]) and parse_split_name(parts[-2]):
            del candidates[-1:]  # A missing test/images must not resolve to images.
        candidates.append(self.base / stated)
        return next((Path(os.path.abspath(path)) for path in candidates if path.exists()), None)

    def find_data_root(self) -> Path:
        """Return the directory that contains this config's images and labels."""
        paths = [self.resolve_path(stated) for group in self.splits.values() for stated in group]
        existing = [path for path in paths if path is not None]
        base = Path(os.path.abspath(self.base))
        if all(path.is_relative_to(base) for path in existing):
            return base
        common = Path(os.path.commonpath([path.parent for path in existing]))
        return common.parent if is_container_name(common.name) else common


def is_yolo_config(path: Path) -> bool:
    """Return whether a YAML file describes a dataset, instead of a model or a training run."""
    return bool(_DATASET_KEY.search(read_text(path, MAX_YAML_BYTES)))


def read_yolo_config(path: Path) -> YoloConfig:
    """Parse a ``data.yaml``. Every scalar stays a string, so ``no`` and ``010`` are class names.

    Raises:
        UserError: The file is invalid.
    """
    try:
        content = yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    with wrap_parse_errors(path, "as a YOLO data.yaml"):
        if not isinstance(content, dict):
            raise ValueError("expected the keys names, train and val")
        splits = {
            split: _require_strings(value if isinstance(value, list) else [value], key)
            for key, value in content.items()
            if (split := parse_split_name(key)) and value not in ("", "null", "~", "None", [])
        }
        names = content.get("names") or []
        if isinstance(names, str):  # YOLOv3 gives the path of a .names file here.
            names = []
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        by_index = {str(int(index)): name for index, name in pairs}
        _require_strings(list(by_index.values()), "names")
        stated_base = path.parent / content.get("path", "")
    config = YoloConfig(path, by_index, splits, stated_base, "kpt_shape" in content)
    # `path` may be another machine's, or that of the original from which this data was copied.
    local_config = config._replace(base=path.parent)
    stated_paths = [stated for group in splits.values() for stated in group]
    is_local = any((path.parent / stated).exists() for stated in stated_paths)
    return config if stated_base.is_dir() and not is_local else local_config


def _require_strings(values: list[Any], key: str) -> list[str]:
    if not all(isinstance(value, str) for value in values):
        raise ValueError(f"the entries of {key} must be strings")
    return values
