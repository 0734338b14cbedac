"""The interface through which generic code reaches what differs between kinds of model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmsan.utils.errors import UserError

if TYPE_CHECKING:
    from mmengine.config import Config
    from torch import Tensor, nn

    from mmsan.checkpoint.io import Checkpoint
    from mmsan.deploy.onnx_file import ExportSpec
    from mmsan.deploy.runtime import ExportedModel
    from mmsan.inference.detector import Detector


class ModelFamily(ABC):
    """How ``--data`` configures one kind of model, how it predicts, and how it is exported.

    A method that takes a config returns a new one, and leaves its argument unchanged.
    """

    @abstractmethod
    def matches(self, model_config: Mapping[str, Any]) -> bool:
        """Whether the ``model`` section of a config describes a model of this family."""

    @abstractmethod
    def configure_training(self, cfg: Config, data: Path | None, **options: Any) -> Config:
        """Apply ``--data`` and the family-specific ``options``, and check that the data exists."""

    @abstractmethod
    def configure_testing(
        self, cfg: Config, data: Path | None, checkpoint: Checkpoint, out: Path | None
    ) -> Config:
        """Apply ``--data`` for evaluating ``checkpoint``. ``out`` is the detections file."""

    def can_test(self, data: Path) -> bool:
        """Whether a model that was trained on ``data`` can be evaluated on it."""
        return True

    def adapt_weights(
        self, model: nn.Module, checkpoint: Checkpoint, is_new_run: bool
    ) -> Mapping[str, Tensor]:
        """Return the state dict to load. ``is_new_run`` is true for fine-tuning."""
        return checkpoint.weights

    @abstractmethod
    def configure_detector(
        self, detectors: Sequence[Detector], threshold: float | None, **options: Any
    ) -> Detector:
        """Combine the loaded ``detectors`` into one, with the options of ``mmsan.load``."""

    @abstractmethod
    def build_export_spec(self, detector: Detector, checkpoint: Checkpoint) -> ExportSpec:
        """Describe the graph that ``mmsan export`` writes."""

    @abstractmethod
    def open_export(self, exported: ExportedModel, source: str) -> Detector | None:
        """Wrap the graph read from the file ``source``. Return None if it is another family's."""


_FAMILIES: list[ModelFamily] = []


def register_family(family: type[ModelFamily]) -> type[ModelFamily]:
    """Class decorator. A family takes precedence over those that were registered before it."""
    _FAMILIES.insert(0, family())
    return family


def list_families() -> list[ModelFamily]:
    """Return the registered families, in order of precedence."""
    return list(_FAMILIES)


def get_family(model_config: Mapping[str, Any]) -> ModelFamily:
    """Return the family of the model that ``model_config`` describes."""
    return next(family for family in _FAMILIES if family.matches(model_config))


def reject_options(options: Mapping[str, Any], model_name: str) -> None:
    """Raise ``UserError`` if any of these options, which a family does not take, is set."""
    if names := [name for name, value in options.items() if value is not None]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        raise UserError(f"{flags} cannot be used with {model_name}.")
