"""Choosing the device, and distributed runs on the CPU. mmengine assumes the first GPU."""

import os
from datetime import timedelta
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.runner import Runner
from torch import distributed

# The other ranks wait while rank 0 computes metrics or pseudo-boxes. NCCL's default is 10 minutes.
DEFAULT_TIMEOUT_SECONDS = 6 * 3600
_MPI_VARIABLES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


class AnyDeviceRunner(Runner):
    """mmengine's runner on the config's ``device``, with gloo where that is the CPU.

    Attributes:
        device: The model's device.
        host_group: A gloo group, whose collectives do not synchronize with a GPU. It is None for
            a single process.
    """

    def setup_env(self, env_cfg: dict) -> None:
        self.device = torch.device(self.cfg.get("device") or get_device())
        dist_cfg = dict(env_cfg.get("dist_cfg", {}))
        dist_cfg["timeout"] = dist_cfg.get("timeout") or DEFAULT_TIMEOUT_SECONDS
        timeout = timedelta(seconds=dist_cfg["timeout"])
        if self.launcher == "mpi":  # mmengine reads LOCAL_RANK, and does not set it.
            for name, source in _MPI_VARIABLES.items():
                if source in os.environ:
                    os.environ[name] = os.environ[source]
            os.environ.setdefault("MASTER_PORT", "29500")
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)
        is_cpu_job = self.distributed and self.device.type == "cpu" and "RANK" in os.environ
        if is_cpu_job and not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=timeout)
        super().setup_env({**env_cfg, "dist_cfg": dist_cfg})
        self.host_group: Any = None
        if self.world_size > 1:
            self.host_group = distributed.new_group(backend="gloo", timeout=timeout)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: torch.nn.Module) -> torch.nn.Module:
        if not self.distributed:
            return revert_sync_batchnorm(model.to(self.device))
        if self.device.type != "cpu":
            return super().wrap_model(model_wrapper_cfg, model)
        return MMDistributedDataParallel(
            module=model,
            broadcast_buffers=False,
            find_unused_parameters=self.cfg.get("find_unused_parameters", False),
        )
