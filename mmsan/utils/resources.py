"""The configs and pretrained models that are installed with mmsan."""

from pathlib import Path

_PACKAGE_DIR = Path(__file__).resolve().parents[1]
PRETRAINED_DIR = _PACKAGE_DIR / "weights"
# A wheel has the configs inside the package, and a checkout has them beside it.
CONFIG_DIR = _PACKAGE_DIR / "configs"
if not CONFIG_DIR.is_dir():
    CONFIG_DIR = _PACKAGE_DIR.parent / "configs"


def list_pretrained_models() -> dict[str, Path]:
    """Return the file of each built-in pretrained model, by name."""
    return {path.stem: path for path in sorted(PRETRAINED_DIR.glob("*.pth"))}
