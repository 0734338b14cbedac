"""Any of timm's ViTs, ConvNeXts and ResNets as a backbone."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from mmsan.checkpoint.pretrained import read_pretrained_weights
from mmsan.checkpoint.state_dicts import load_weights_strictly
from mmsan.compat.lazy_imports import import_timm
from mmsan.models.backbones.cache import FeatureCache
from mmsan.models.backbones.layout import FeatureLayout
from mmsan.utils.errors import UserError

_VIT_MODULES = ("vision_transformer", "deit", "eva")  # They take any input size if asked to.


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Gives the outputs of some stages of a timm model. A ViT's stages are its blocks.

    Batch norms keep their pretrained statistics.

    Args:
        name: A timm architecture, with or without a tag. The tag selects the input normalization.
        weights: A Hugging Face repository or a file. ``None`` gives a random initialization.
        out_indices: The stages to return, in increasing order. Later ones are not built.
        frozen_stages: So many stages are frozen, and all layers before them. -1 freezes nothing.
        output_stride: For a CNN: later stages are dilated, so that none has a larger stride.
        drop_path_rate: Of stochastic depth, at the last block.
        feature_cache: A directory that keeps the features of every input. For a frozen backbone.

    Attributes:
        layout: The channels and strides of the outputs.
        preprocessing: The settings that the detector's data preprocessor needs.
    """

    def __init__(
        self,
        name: str,
        weights: str | None,
        out_indices: Sequence[int],
        frozen_stages: int = 0,
        output_stride: int | None = None,
        drop_path_rate: float = 0.0,
        feature_cache: str | None = None,
    ) -> None:
        super().__init__()
        self.model = _create_model(name, output_stride, drop_path_rate)
        self.name, self.weights, self.out_indices = name, weights, list(out_indices)
        stages = list(self.model.feature_info)
        expected = [index for index in range(len(stages)) if index in self.out_indices]
        if not expected or self.out_indices != expected:
            raise UserError(
                f"out_indices must increase from 0 to {len(stages) - 1} for {name}, "
                f"got {out_indices}."
            )
        self.model.prune_intermediate_layers(self.out_indices, prune_norm=True, prune_head=True)
        self.layout = FeatureLayout(
            *([stages[index][key] for index in expected] for key in ("num_chs", "reduction"))
        )
        self.preprocessing = {
            "mean": [255 * value for value in self.model.pretrained_cfg["mean"]],
            "std": [255 * value for value in self.model.pretrained_cfg["std"]],
            "bgr_to_rgb": True,
            "pad_size_divisor": max(self.layout.strides),
        }
        self.is_frozen = frozen_stages > expected[-1]
        if frozen_stages >= 0:
            self._freeze_before(None if self.is_frozen else stages[frozen_stages]["module"])
        if feature_cache is not None and not self.is_frozen:
            raise UserError(
                f"feature_cache needs a frozen backbone: set frozen_stages={expected[-1] + 1}."
            )
        self.cache = None if feature_cache is None else FeatureCache(feature_cache)
        self.train()

    def _freeze_before(self, module_name: str | None) -> None:
        """timm registers its layers in the order in which they run."""
        for name, module in self.model.named_modules():
            if name == module_name:
                break
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)

    def init_weights(self) -> None:
        if self.weights is not None:
            keys, weights = self.model.state_dict().keys(), read_pretrained_weights(self.weights)
            # The file also has the classifier, and the stages after the last output.
            used = {key: tensor for key, tensor in weights.items() if key in keys}
            hint = f"Set model.backbone.weights to timm's weights for {self.name}."
            load_weights_strictly(self.model, used, self.weights, hint)
        self._is_init = True

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode and not self.is_frozen)
        for module in self.modules():
            if isinstance(module, _BatchNorm):
                module.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if self.cache is not None and len(images):
            return self.cache(self, self._compute_stages, images)
        return self._compute_stages(images)

    def _compute_stages(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            self.model.forward_intermediates(
                images, indices=self.out_indices, stop_early=True, intermediates_only=True
            )
        )


def _create_model(name: str, output_stride: int | None, drop_path_rate: float) -> Any:
    timm = import_timm()
    # timm reads a prefix such as "hf-hub:" or "local-dir:" as a source to load a config from.
    if not isinstance(name, str) or ":" in name or not timm.is_model(name):
        raise UserError(f"{name!r} is not a timm architecture. timm.list_models() lists them.")
    options: dict[str, Any] = {"output_stride": output_stride, "drop_path_rate": drop_path_rate}
    if timm.models.is_model_in_modules(name, _VIT_MODULES):
        options |= {"dynamic_img_size": True, "dynamic_img_pad": True}
    model = timm.create_model(name, num_classes=0, **{k: v for k, v in options.items() if v})
    if not hasattr(model, "prune_intermediate_layers"):
        raise UserError(f"timm's {name} does not give its intermediate features.")
    return model
