import os

import pytest
from hypothesis import settings

import mmsan.models  # noqa: F401
from mmsan import apis
from mmsan.datasets.scenes import write_scenes

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=os.path.join(os.devnull, "empty"))
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    tree = tmp_path_factory.mktemp("data") / "scenes"
    write_scenes(tree, {"train": 300, "val": 8, "test": 25})
    return tree


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """A short run of the demo's model: for the tests that need trained weights."""
    options = {"train_cfg.max_iters": 150, "train_cfg.val_interval": 75}
    return apis.train(
        "san/rfcn_tiny_scenes", scenes, tmp_path_factory.mktemp("run"), options=options
    )
