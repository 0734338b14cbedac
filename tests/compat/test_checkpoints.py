import io
import os
import pickle
import sys
import tarfile

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from mmsan import UserError
from mmsan.compat.checkpoints import RESTRICTED_BY_DEFAULT, load_restricted


@pytest.mark.skipif(not RESTRICTED_BY_DEFAULT, reason="mmengine reads its files before torch 2.6")
def test_checkpoint_loader_accepts_log_buffers(tmp_path):
    path = tmp_path / "epoch_1.pth"
    torch.save({"log": HistoryBuffer([1.0, 3.0], [1, 1]), "best": np.float64(0.5)}, path)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path)  # Without the workaround.
    content = CheckpointLoader.load_checkpoint(str(path), "cpu")
    assert (content["log"].mean(), content["best"]) == (2, 0.5)


class PickledCall:
    def __init__(self, function, *args):
        self.call = (function, args)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("container", ["zip", "legacy", "tar", "tar before zip"])
def test_load_restricted_runs_no_code(tmp_path, container):
    marker, path = tmp_path / "ran", tmp_path / "file.pth"
    payload = PickledCall(os.mkdir, str(marker))
    if container in ("zip", "legacy"):
        torch.save(payload, path, _use_new_zipfile_serialization=container == "zip")
    else:
        with tarfile.open(path, "w") as archive:
            member, data = tarfile.TarInfo("storages"), pickle.dumps(payload)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        if container == "tar before zip":
            with path.open("ab") as file:
                torch.save({}, file)
    with pytest.raises(UserError, match="not a checkpoint of tensors and plain data"):
        load_restricted(path)
    assert not marker.exists()


@pytest.mark.skipif(RESTRICTED_BY_DEFAULT, reason="fixed in torch 2.6")
def test_old_weights_only_load_extracts_tar_and_loads_torchscript(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "tar.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    monkeypatch.setattr(tarfile.TarFile, "extract", lambda *args, **kwargs: sys.exit("unpacked"))
    with pytest.raises(SystemExit):
        torch.load(tmp_path / "tar.pth", weights_only=True)
    with pytest.raises(UserError, match="zip format"):
        load_restricted(tmp_path / "tar.pth")
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(tmp_path / "script.pth"))
    assert callable(torch.load(tmp_path / "script.pth", weights_only=True))


def test_load_restricted_limits_getattr_to_buffer_statistics(tmp_path):
    torch.save(PickledCall(getattr, HistoryBuffer, "__init__"), tmp_path / "file.pth")
    with pytest.raises(UserError):
        load_restricted(tmp_path / "file.pth")


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_load_restricted_rejects_torchscript(tmp_path):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(tmp_path / "file.pth"))
    with pytest.raises(UserError):
        load_restricted(tmp_path / "file.pth")
