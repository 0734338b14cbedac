"""Two CPU processes on gloo, started by the scripts in tools/."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import torch
from engine_stubs import train_stub
from helpers import DISCNN_RECOMMENDED, ROOT, TINY, format_voc_object, write_voc

from mmsan import apis
from mmsan.checkpoint.io import read_checkpoint
from mmsan.evaluation.tables import format_ap_table

# Records what each rank saw, and the weights that it ended with.
PROBE = """
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmsan.models.san.branches import assign_branches

@HOOKS.register_module()
class Probe(Hook):
    def before_train(self, runner):
        self.objects, self.branches = [], []
        head = runner.detector.roi_head
        compute_losses = head.compute_san_losses

        def record_branches(maps, rois, *args):
            branches = assign_branches(rois.bboxes[rois.is_valid], (36, 72))
            if head.training:
                self.branches.append(sorted(set(branches.tolist())))
            return compute_losses(maps, rois, *args)

        head.compute_san_losses = record_branches
        if runner.rank == 1:  # No proposals: its RoIs are its objects, of one size, or none at all.
            runner.detector.train_cfg.rpn_proposal.min_bbox_size = 10_000

    def before_train_iter(self, runner, batch_idx, data_batch):
        self.objects.append(len(data_batch["data_samples"][0].gt_instances))

    def after_train(self, runner):
        weights = runner.detector.state_dict()
        record = dict(objects=self.objects, branches=self.branches, weights=weights)
        torch.save(record, f"rank{runner.rank}.pth")
"""


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_script(script, *args, cwd, **variables):
    variables = {
        "PYTHON": sys.executable,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": 1,
        **variables,
    }
    return subprocess.Popen(
        ["bash", ROOT / "tools" / script, *map(str, args)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_output(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output


def test_ranks_agree_with_empty_image_and_unused_branches(tmp_path):
    images = {"empty": "", "small": format_voc_object("disc", (10, 10, 30, 30))}
    write_voc(tmp_path / "data", images, size=(192, 144), splits=("train", "val"))
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "config.py").write_text(f"""
_base_ = "mmsan::{TINY}.py"
custom_imports = dict(imports=["probe"])
custom_hooks = [dict(type="Probe")]
model = dict(neck=dict(centre=True), backbone=dict(norm_eval=True))
train_dataloader = dict(batch_size=1)
train_cfg = dict(max_iters=5, val_interval=2)
""")
    arguments = ("config.py", 2, "--data", "data", "--work-dir", "run")
    wait_for_output(start_script("dist_train.sh", *arguments, cwd=tmp_path, PORT=find_free_port()))
    first, second = (torch.load(tmp_path / f"rank{rank}.pth") for rank in (0, 1))
    assert [a + b for a, b in zip(first["objects"], second["objects"], strict=True)] == [1] * 10
    assert set(first["objects"]) == {0, 1}
    assert {tuple(used) for used in second["branches"]} == {(), (0,)}
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not first["weights"]["roi_head.branches.0.bias"].eq(0).all()
    last = read_checkpoint(tmp_path / "run/last.pth")
    torch.testing.assert_close(last.weights, first["weights"], rtol=0, atol=0)
    assert last.training["images_seen"] == 5 * 4


def test_discnn_generates_pseudo_boxes_and_calibrates_once(scenes, tmp_path):
    (tmp_path / "mock_labeling.py").write_text("""
import numpy as np
from mmsan.models.labeling import generator

def generate_boxes(paths, tags, device):
    print("Generating boxes", flush=True)
    return [generator.ImageBoxes(np.array([[9, 9, 60, 50]]), tags[0], np.ones(1))] * len(paths)

generator.generate_boxes = generate_boxes
""")
    (tmp_path / "config.py").write_text(f"""
_base_ = "mmsan::{DISCNN_RECOMMENDED}.py"
custom_imports = dict(imports=["mmsan.models", "mock_labeling"])
train_dataloader = dict(batch_size=2)
val_dataloader = dict(dataset=dict(held_out=0.02))
train_cfg = dict(max_iters=1)
""")
    arguments = ("config.py", 2, "--data", scenes, "--work-dir", "run", "--positive", "disc")
    output = wait_for_output(
        start_script("dist_train.sh", *arguments, cwd=tmp_path, PORT=find_free_port())
    )
    threshold = read_checkpoint(tmp_path / "run/best.pth").weights["threshold"]
    assert output.count(f"Threshold {threshold:.2f} accepts") == 1
    assert output.count("Generating boxes") == 1


def test_two_nodes_evaluate_as_one_process(trained, scenes, tmp_path):
    """25 images, so one rank's shard is padded."""
    expected = apis.evaluate(TINY, trained.checkpoint, scenes, out=tmp_path / "one.json")
    arguments = (TINY, trained.checkpoint, 1, "--data", scenes, "--out", "two.json")
    port = find_free_port()
    nodes = [
        start_script("dist_test.sh", *arguments, cwd=tmp_path, PORT=port, NNODES=2, NODE_RANK=n)
        for n in (0, 1)
    ]
    outputs = [wait_for_output(node) for node in nodes]
    assert format_ap_table(expected) in outputs[0]
    assert "mAP" not in outputs[1]
    one, two = (json.loads((tmp_path / name).read_text()) for name in ("one.json", "two.json"))
    assert one["images"] == two["images"]


STUB = f"""
_base_ = "mmsan::{TINY}.py"
custom_imports = dict(imports=["mmsan.models", "engine_stubs", "probe"])
custom_hooks = [dict(type="Probe")]
model = dict(_delete_=True, type="StubModel")
train_dataloader = dict(num_workers=1, dataset=dict(data_root="DATA"))
train_cfg = dict(max_iters=1_000_000, val_interval=None)
val_cfg = val_dataloader = val_evaluator = None
"""
STUB_PROBE = """
import pathlib
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

@HOOKS.register_module()
class Probe(Hook):
    def before_train_iter(self, runner, data_batch, **_):
        if runner.rank == 1 and runner.iter == 4:
            runner.detector.overflow_at = OVERFLOW_AT
            pathlib.Path("image.txt").write_text(data_batch["data_samples"][0].img_path)
"""


def start_stub_run(scenes, directory, overflow_at):
    (directory / "config.py").write_text(STUB.replace("DATA", str(scenes)))
    (directory / "probe.py").write_text(STUB_PROBE.replace("OVERFLOW_AT", str(overflow_at)))
    variables = dict(
        PORT=find_free_port(), PYTHONPATH=os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    )
    return start_script(
        "dist_train.sh", "config.py", 2, "--work-dir", "run", cwd=directory, **variables
    )


def test_sigterm_under_torchrun_saves(scenes, tmp_path):
    """torchrun forwards it to each rank's process group, which includes the loader's worker."""
    process = start_stub_run(scenes, tmp_path, overflow_at=None)
    while process.poll() is None and not (tmp_path / "image.txt").exists():
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    output = process.communicate(timeout=120)[0]
    assert output.count("mmsan: interrupted") == 2, output
    assert read_checkpoint(tmp_path / "run/last.pth").training["images_seen"] >= 5 * 8


def test_non_finite_loss_names_images_of_the_failing_rank(scenes, tmp_path):
    output = start_stub_run(scenes, tmp_path, overflow_at=5).communicate(timeout=120)[0]
    assert f"nan at iteration 5, on {(tmp_path / 'image.txt').read_text()}" in output
    assert not (tmp_path / "run/last.pth").exists()


def test_mpi_launcher_sets_local_rank_and_honors_timeout(scenes, tmp_path, monkeypatch, no_plots):
    variables = dict(RANK="0", SIZE="1", LOCAL_RANK="0")
    environment = {f"OMPI_COMM_WORLD_{name}": value for name, value in variables.items()}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    monkeypatch.setattr(os, "environ", os.environ | environment)
    timeouts, initialize = [], torch.distributed.init_process_group

    def record_timeout(backend, timeout):
        timeouts.append(timeout)
        initialize(backend, timeout=timeout)

    monkeypatch.setattr(torch.distributed, "init_process_group", record_timeout)
    options = {"env_cfg.dist_cfg.timeout": 77}
    try:
        train_stub(scenes, tmp_path, options, launcher="mpi", device="cpu")
    finally:
        torch.distributed.destroy_process_group()
    assert (os.environ["LOCAL_RANK"], timeouts) == ("0", [timedelta(seconds=77)])
