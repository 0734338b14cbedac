"""mmengine's runner with mmsan's checkpoints, data loaders and console output."""

import copy
import logging
import multiprocessing
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar
from urllib.error import URLError

import torch
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapperDict
from torch import Tensor
from torch.utils.data import DataLoader

from mmsan.checkpoint.anchor_remapping import remap_anchor_weights
from mmsan.checkpoint.class_remapping import remap_class_weights
from mmsan.checkpoint.io import Checkpoint, read_checkpoint, write_checkpoint
from mmsan.checkpoint.state_dicts import load_weights_strictly
from mmsan.checkpoint.stored_config import serialize_config
from mmsan.compat.distributed import AnyDeviceRunner
from mmsan.config.dumping import dump_config, get_dumped_config_name
from mmsan.config.family import get_family
from mmsan.engine import optimizer
from mmsan.engine.dataloader import build_dataloader
from mmsan.engine.evaluations import compute_validation_fingerprint
from mmsan.engine.loop import ResumableLoop
from mmsan.engine.upstream_hooks import SUBSTITUTES
from mmsan.structures.annotations import get_class_key
from mmsan.utils.errors import DownloadError, UserError

LAST_CHECKPOINT, BEST_CHECKPOINT = "last.pth", "best.pth"
_UPSTREAM_HOOKS = (
    "runtime_info",
    "timer",
    "sampler_seed",
    "logger",
    "param_scheduler",
    "checkpoint",
)

HookT = TypeVar("HookT", bound=Hook)


class Runner(AnyDeviceRunner):
    """Never executes text from a checkpoint, and never loads only part of its weights.

    A hook keeps state across a resume in the dict that ``before_save_checkpoint`` and
    ``after_load_checkpoint`` receive: the checkpoint's ``training`` section and ``state_dict``.

    Attributes:
        checkpoint_about: The ``about`` section of the checkpoints that are saved next.
    """

    checkpoint_about: Mapping[str, Any] = MappingProxyType({})

    @property
    def detector(self) -> torch.nn.Module:
        return self.model.module if is_model_wrapper(self.model) else self.model

    @property
    def is_training(self) -> bool:
        return not isinstance(self._train_loop, dict | None)

    def get_hook(self, hook_type: type[HookT]) -> HookT | None:
        """Return the first registered hook of ``hook_type``, or None."""
        return next((hook for hook in self.hooks if isinstance(hook, hook_type)), None)

    def setup_env(self, env_cfg: dict) -> None:
        """mmengine sets its own start method, and warns if it finds Python's default instead."""
        multiprocessing.set_start_method(None, force=True)
        super().setup_env(env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """The log file gets every message, and the console only warnings and errors."""
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.setLevel(max(handler.level, logging.WARNING))
                handler.setFormatter(logging.Formatter("warning: %(message)s"))
                # mmengine warns of each frozen tensor, though the config froze it on purpose.
                handler.addFilter(lambda record: "requires_grad=False" not in record.getMessage())
        return logger

    def build_visualizer(self, visualizer: Any = None) -> Any:
        """mmengine keeps one instance for each name, which would log to an earlier run's files."""
        if isinstance(visualizer, dict):
            visualizer = {**visualizer, "name": self.experiment_name}
        return super().build_visualizer(visualizer)

    def _log_env(self, env_cfg: dict) -> None:
        """mmengine's report runs compilers, which mmsan does not require."""
        self.logger.info(
            f"torch {torch.__version__}, {self.world_size} processes, seed {self.seed}"
        )
        self.logger.info(f"Config:\n{self.cfg.pretty_text}")

    @master_only
    def dump_config(self) -> None:
        """Write a config that can start a new run, unless that would overwrite its source."""
        target = Path(self.work_dir, get_dumped_config_name(self.cfg))
        if (
            self._train_loop is not None
            and target.resolve() != Path(self.cfg.filename or "").resolve()
        ):
            dump_config(self.cfg, target)

    def register_default_hooks(self, hooks: Mapping[str, Any] | None = None) -> None:
        """None disables any hook. mmengine accepts that only for those that it adds itself."""
        super().register_default_hooks(
            {name: hook for name, hook in (hooks or {}).items() if hook or name in _UPSTREAM_HOOKS}
        )

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        if isinstance(hook, dict) and isinstance(self._train_loop, dict):
            name = str(hook["type"]).removeprefix("mmengine.")
            if name in SUBSTITUTES and self._train_loop.get("type") == "ResumableLoop":
                hook = {**hook, "type": SUBSTITUTES[name]}
        super().register_hook(hook, priority)

    def build_dataloader(self, dataloader: Any, **kwargs: Any) -> DataLoader:
        if isinstance(dataloader, DataLoader):
            return dataloader
        return build_dataloader(dataloader, self.device, **kwargs)

    def build_model(self, model: Any) -> torch.nn.Module:
        model = super().build_model(copy.deepcopy(model))  # DETR's head writes to its config.
        if self.device.type == "cuda":  # Pinned images are then copied asynchronously.
            model.data_preprocessor._non_blocking = True
        return model

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if not isinstance(optim_wrapper, dict):
            return super().build_optim_wrapper(optim_wrapper)
        wrapper = super().build_optim_wrapper(optimizer.enable_fused_kernel(optim_wrapper))
        has_values_per_group = any(
            isinstance(scheduler.get(key), list | tuple)
            for scheduler in self.param_schedulers or ()
            for key in ("eta_max", "min_value")
            if isinstance(scheduler, dict)
        )
        if not has_values_per_group and not isinstance(wrapper, OptimWrapperDict):
            optimizer.merge_parameter_groups(wrapper.optimizer)
        return wrapper

    def scale_lr(self, optim_wrapper: Any, auto_scale_lr: dict | None = None) -> None:
        if not isinstance(self.train_loop, ResumableLoop):
            super().scale_lr(optim_wrapper, auto_scale_lr)
        elif (factor := self.train_loop.scaling.lr_factor) != 1:
            self.logger.info(f"Scaling the learning rate by {factor:.4g} for the batch size.")
            for group in optim_wrapper.param_groups:
                group["lr"] *= factor

    def _init_model_weights(self) -> None:
        if self._load_from is not None:  # Every tensor is about to be replaced.
            return
        try:
            super()._init_model_weights()
        except URLError as error:
            raise DownloadError(
                f"Could not download the weights that the config's init_cfg names ({error.reason})."
                " Check the connection, or download them elsewhere and pass "
                "--cfg-options model.backbone.init_cfg.checkpoint=FILE."
            ) from None

    def save_checkpoint(
        self, out_dir: str, filename: str, *_: Any, save_optimizer: bool = True, **__: Any
    ) -> None:
        """Write the files of mmengine's ``CheckpointHook`` in mmsan's format."""
        self.train_loop.read_losses()
        self.save(Path(out_dir, filename), resumable=save_optimizer)

    @master_only
    def save(self, path: Path, resumable: bool) -> None:
        """Write a checkpoint, with the optimizer's and hooks' state if ``resumable`` is set.

        Raises:
            UserError: A weight is not finite, or the file cannot be written.
        """
        weights = self.detector.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise UserError(
                f"The weights are no longer finite, so {path} was not overwritten. "
                "Lower the learning rate (--lr)."
            )
        training = {
            "images_seen": self.train_loop.images_seen,
            "schedule_position": self.train_loop.schedule_position,
            "seed": self.seed,
            "validation_fingerprint": self._validation_fingerprint,
            **optimizer.dump_optimizer_state(self.optim_wrapper, self.detector),
            "state_dict": weights,
        }
        self.call_hook("before_save_checkpoint", checkpoint=training)
        weights = training.pop("state_dict")  # EMAHook has replaced them with the average.
        config, classes = self.cfg.to_dict(), self._get_classes()
        checkpoint = Checkpoint(
            weights, classes, config, training if resumable else None, dict(self.checkpoint_about)
        )
        write_checkpoint(path, checkpoint)

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> Checkpoint:
        checkpoint = read_checkpoint(filename)
        self.load_weights(checkpoint, filename)
        return checkpoint

    def load_weights(self, checkpoint: Checkpoint, filename: str) -> None:
        """Load all weights. A new run may have other classes and anchors than the checkpoint.

        Raises:
            UserError: A tensor is missing, unexpected or of another shape, or the classes differ.
        """
        is_new_run = self.is_training and not self._resume
        family, classes = get_family(self.cfg.model), self._get_classes()
        weights = family.adapt_weights(self.detector, checkpoint, is_new_run)
        remedy = f"It has {len(checkpoint.classes)} classes. Use the config saved beside it."
        if is_new_run:
            weights = remap_class_weights(self.detector, weights, checkpoint.classes, classes)
            weights = remap_anchor_weights(weights, checkpoint.config, self.cfg.to_dict())
            remedy = "Use the config that trained it, which is saved beside it."
        if "recipe" in checkpoint.about:
            remedy = f"Its config is {checkpoint.about['recipe']}."
        load_weights_strictly(self.detector, weights, filename, remedy)
        stored_keys, keys = (
            list(map(get_class_key, names)) for names in (checkpoint.classes, classes)
        )
        if not is_new_run and stored_keys != keys:
            raise UserError(
                f"{filename} has the classes {list(checkpoint.classes)}, but the config's are "
                f"{list(classes)}. They must be the same, in the same order."
            )
        self._has_loaded = True

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        """Restore the run's state. The learning rate and the length come from the config."""
        checkpoint = self.load_checkpoint(filename)
        if checkpoint.training is None or not isinstance(self.train_loop, ResumableLoop):
            raise UserError(
                f"{filename} has no optimizer state, so it cannot be resumed. Resume last.pth, or "
                f"start a new run with --from {filename}."
            )
        training = dict(checkpoint.training)
        if not optimizer.is_optimizer_state_compatible(self.optim_wrapper, self.detector, training):
            raise UserError(
                f"{filename} was trained with another optimizer or other frozen layers. To start "
                f"a new run from its weights, pass --from {filename}."
            )
        optimizer.load_optimizer_state(self.optim_wrapper, self.detector, training)
        # A file of 0.3.0 has neither key. It keeps its history, and best.pth is evaluated anew.
        training.setdefault("best_metrics", None)
        fingerprint = self._validation_fingerprint
        if training.get("validation_fingerprint", fingerprint) != fingerprint:
            training.update(evaluations=[], best_metrics=None)  # They describe other labels.
        if Path(filename).resolve() != Path(self.work_dir, LAST_CHECKPOINT).resolve():
            training["best_metrics"] = None  # They describe another best.pth.
        self._seed = self.train_dataloader.sampler.seed = training["seed"]
        self.train_loop.seek(training)
        weights: Mapping[str, Tensor] = {
            name: tensor.clone() for name, tensor in self.detector.state_dict().items()
        }
        self.call_hook("after_load_checkpoint", checkpoint=training | {"state_dict": weights})
        self.detector.load_state_dict(weights)  # EMAHook has swapped the trained weights back in.

    @cached_property
    def _validation_fingerprint(self) -> str | None:
        if self.val_loop is None:
            return None
        cfg = self.cfg
        pipeline = cfg.val_dataloader.dataset.get("pipeline")
        settings = serialize_config([pipeline, cfg.val_evaluator, cfg.model.get("test_cfg")])
        settings += filter(None, [cfg.get("tile")])
        return compute_validation_fingerprint(self.val_dataloader.dataset, settings)

    def _get_classes(self) -> Sequence[str]:
        loader = self.train_dataloader if self.is_training else self.test_dataloader
        return loader.dataset.metainfo["classes"]
