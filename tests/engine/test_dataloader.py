import os
import signal
import time

import pytest
import torch
from helpers import TINY
from mmengine.registry import DefaultScope

from mmsan.apis import load_config
from mmsan.engine.dataloader import PackedBatch, build_dataloader, get_default_worker_count


def build_test_loader(scenes, **settings):
    if settings["num_workers"]:
        settings["multiprocessing_context"] = "fork"  # As the runner sets it.
    config = load_config(TINY).test_dataloader
    config.dataset.data_root = str(scenes)
    with DefaultScope.overwrite_default_scope("mmdet"):
        return build_dataloader(
            {**config, "batch_size": 3, **settings}, torch.device("cpu"), seed=0
        )


def test_packed_batch_round_trip_through_worker(scenes, monkeypatch):
    expected = next(iter(build_test_loader(scenes, num_workers=0)))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        loader = build_test_loader(scenes, num_workers=1, pin_memory=True)
    loader.pin_memory = False
    packed = next(iter(loader))
    assert isinstance(packed, PackedBatch)
    batch = packed.unpack()
    torch.testing.assert_close(batch["inputs"], expected["inputs"])
    for sample, original in zip(batch["data_samples"], expected["data_samples"], strict=True):
        assert sample.metainfo == original.metainfo
        assert sample.gt_instances.bboxes.tensor.equal(original.gt_instances.bboxes.tensor)
        assert sample.gt_instances.labels.equal(original.gt_instances.labels)


@pytest.mark.parametrize(
    ("device", "process_count", "expected"), [("cpu", 1, 0), ("cuda", 1, 16), ("cuda", 4, 6)]
)
def test_default_worker_count(monkeypatch, device, process_count, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(process_count))
    assert get_default_worker_count(torch.device(device)) == expected


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs sigwaitinfo")
def test_worker_survives_sigterm_from_other_process(scenes):
    batches = iter(build_test_loader(scenes, num_workers=1))
    next(batches)
    os.system(f"kill -TERM {batches._workers[0].pid}")
    time.sleep(0.2)
    assert len(list(batches)) == 8
