"""Check that an installed mmsan has all its modules, configs and models, and that its demo learned.

Usage: check_install.py CHECKOUT [DEMO_DIRECTORY]
"""

import sys
import tempfile
from pathlib import Path

import mmsan
from mmsan import apis
from mmsan.apis.demo import SAMPLE_IMAGE
from mmsan.utils.errors import DownloadError
from mmsan.utils.resources import CONFIG_DIR, list_pretrained_models


def list_files(directory: Path) -> set[Path]:
    globs = ("*.py", "*.md", "*.pth", "*.ttf", "*.otf", "py.typed")
    return {path.relative_to(directory) for glob in globs for path in directory.rglob(glob)}


def check_files(checkout: Path) -> None:
    package_directory = Path(mmsan.__file__).parent
    assert checkout not in package_directory.parents, "mmsan is imported from the checkout"
    for name, directory in (("mmsan", package_directory), ("configs", CONFIG_DIR)):
        missing = list_files(checkout / name) - list_files(directory)
        assert not missing, f"setup.cfg leaves out these files of {name}: {sorted(missing)}"


def check_config_inheritance() -> None:
    name = "san/rfcn_r50_voc"
    with tempfile.TemporaryDirectory() as directory:
        (child := Path(directory, "child.py")).write_text(f"_base_ = 'mmsan::{name}.py'")
        assert apis.load_config(child).model.backbone == apis.load_config(name).model.backbone


def check_pretrained_models() -> None:
    assert mmsan.load("discnn-car").classes == ("car",)
    for name in list_pretrained_models().keys() - {"discnn-car"}:
        try:
            detector = mmsan.load(name)
        except DownloadError as error:
            print(f"SKIPPED: {name}. {error}")
            continue
        top = detector(SAMPLE_IMAGE).pred_instances[0]
        assert detector.classes[top.labels] == "person" and top.scores > 0.6, (name, top)


def check_demo(directory: Path) -> None:
    metrics = apis.evaluate("san/rfcn_tiny_scenes", directory / "best.pth", directory / "scenes")
    assert metrics["voc07/mAP"] >= 0.7, metrics
    assert list(directory.glob("visualizations/*.jpg"))
    assert (directory / "discnn-car" / SAMPLE_IMAGE.name).is_file()
    print(f"The demo's model has {100 * metrics['voc07/mAP']:.1f} mAP")


if __name__ == "__main__":
    checkout, *demo_directories = (Path(argument).resolve() for argument in sys.argv[1:])
    check_files(checkout)
    check_config_inheritance()
    for demo_directory in demo_directories:
        check_pretrained_models()
        check_demo(demo_directory)
    print("The installation is complete")
