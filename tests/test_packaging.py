import configparser

from helpers import ROOT


def test_setup_cfg_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    packages = {
        ".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("mmsan/**/*.py")
    }
    assert set(setup["options"]["packages"].split()) == packages | {"mmsan.configs"}
