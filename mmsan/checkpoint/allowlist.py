"""The classes that a config read from a file may instantiate.

Restricted unpickling alone does not keep code out. Registries import any dotted ``type``, mmcv's
``batched_nms`` passes its ``type`` to ``eval``, and some registered classes execute or download
files that their arguments name. The lists below were reviewed against the pinned releases of mmcv,
mmengine and mmdet.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from mmdet import registry
from mmengine.registry import Registry

from mmsan.utils.errors import UserError

INFERENCE_REGISTRIES = (registry.MODELS, registry.TASK_UTILS, registry.TRANSFORMS)
TRAINING_REGISTRIES = (
    *INFERENCE_REGISTRIES,
    registry.DATA_SAMPLERS,
    registry.DATASETS,
    registry.HOOKS,
    registry.LOG_PROCESSORS,
    registry.LOOPS,
    registry.METRICS,
    registry.OPTIM_WRAPPER_CONSTRUCTORS,
    registry.OPTIM_WRAPPERS,
    registry.OPTIMIZERS,
    registry.PARAM_SCHEDULERS,
)

# The keys whose string value reaches a registry. ConvModule looks up its padding_mode in one.
_TYPE_KEYS = ("type", "constructor", "conv_type", "ema_type", "padding_mode", "resize_type")
_UNREGISTERED_TYPES = frozenset(
    {"nms", "soft_nms", "RoIAlign", "RoIPool", "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"}
    | {"SimpleRoIAlign", "conv", "interpolation_conv", "last_conv"}  # The last three are FPG's.
    | {"zeros", "circular", "default_collate", "pseudo_collate"}
    | {"ObjectFinder"}  # In stored configs, from which its family removes it before building.
)
# mmsan's one class that writes to a path of its config's choice. No training config has it.
_DENIED_TYPES = frozenset({"DetectionsFile"})
_UPSTREAM_PACKAGES = ("mmcv", "mmdet", "mmengine", "torch")
# Prefixes of qualified class names. Other packages' classes are mmsan's, or the running program's.
_ALLOWED_PREFIXES = (
    "mmcv.cnn.bricks.",
    "mmcv.ops.",
    "mmcv.transforms.",
    "mmdet.datasets.cityscapes.",
    "mmdet.datasets.coco.",
    "mmdet.datasets.dataset_wrappers.",
    "mmdet.datasets.lvis.",
    "mmdet.datasets.objects365.",
    "mmdet.datasets.samplers.",
    "mmdet.datasets.transforms.",
    "mmdet.datasets.voc.",
    "mmdet.datasets.wider_face.",
    "mmdet.datasets.xml_style.",
    "mmdet.engine.",
    "mmdet.evaluation.metrics.coco_metric.",
    "mmdet.evaluation.metrics.voc_metric.",
    "mmdet.models.backbones.",
    "mmdet.models.data_preprocessors.",
    "mmdet.models.dense_heads.",
    "mmdet.models.detectors.",
    "mmdet.models.layers.",
    "mmdet.models.losses.",
    "mmdet.models.necks.",
    "mmdet.models.roi_heads.",
    "mmdet.models.seg_heads.",
    "mmdet.models.task_modules.",
    "mmdet.models.test_time_augs.",
    "mmengine.dataset.",
    "mmengine.hooks.",
    "mmengine.model.averaged_model.",
    "mmengine.model.base_model.data_preprocessor.",
    "mmengine.optim.",
    "mmengine.runner.log_processor.",
    "mmengine.runner.loops.",
    "mmengine.utils.dl_utils.parrots_wrapper.SyncBatchNorm",
    "torch.nn.modules.",
    "torch.optim.",
)
_DENIED_PREFIXES = (
    # These can redirect the key from which a later transform reads a file name.
    "mmcv.transforms.wrappers.KeyMapper",
    "mmcv.transforms.wrappers.TransformBroadcaster",
    # These pass their arguments to another library.
    "mmdet.datasets.transforms.instaboost.",
    "mmdet.datasets.transforms.transforms.Albu",
    "mmdet.models.detectors.d2_wrapper.",
    "mmengine.hooks.profiler_hook.",
    "mmengine.optim.optimizer.zero_optimizer.",
    # These download language models.
    "mmdet.datasets.transforms.text_transformers.",
    "mmdet.models.dense_heads.atss_vlfusion_head.",
    "mmdet.models.detectors.glip.",
    "mmdet.models.detectors.grounding_dino.",
    # These execute a config file, load a checkpoint or call eval.
    "mmdet.models.detectors.kd_one_stage.",
    "mmdet.models.detectors.lad.",
    "mmdet.models.task_modules.tracking.",
)
# timm.create_model reads or downloads what these name, as it does a name such as "hf-hub:a/b".
_TIMM_FILE_KEYS = ("cache_dir", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay")


def check_allowlist(config: Any, registries: Iterable[Registry], source: str) -> None:
    """Check every type in a config, at any depth.

    Args:
        config: Nested dicts, lists and tuples.
        registries: The registries from which the config will be built.
        source: The file that holds the config, for the error message.

    Raises:
        UserError: The config refers to something that is not allowed.
    """
    _check_value(config, _collect_allowed_types(registries), source)


def _collect_allowed_types(registries: Iterable[Registry]) -> set[str]:
    allowed_types, denied_types = set(_UNREGISTERED_TYPES), set(_DENIED_TYPES)
    for child in registries:
        for name, class_ in {**child.parent.module_dict, **child.module_dict}.items():
            path = f"{class_.__module__}.{class_.__name__}"
            is_allowed = path.partition(".")[0] not in _UPSTREAM_PACKAGES or (
                path.startswith(_ALLOWED_PREFIXES) and not path.startswith(_DENIED_PREFIXES)
            )
            (allowed_types if is_allowed else denied_types).add(name)
    return allowed_types - denied_types


def _check_value(value: Any, allowed_types: set[str], source: str) -> None:
    if isinstance(value, dict):
        _check_entries(value, allowed_types, source)
        value = list(value.values())
    elif isinstance(value, list | tuple) and len(value) == 2 and value[0] in _TYPE_KEYS:
        # dict() would turn the pair ("type", name) into an entry.
        raise UserError(f"{source} has a type in a list, which mmsan does not build.")
    if isinstance(value, list | tuple):
        for item in value:
            _check_value(item, allowed_types, source)


def _check_entries(entries: Mapping[Any, Any], allowed_types: set[str], source: str) -> None:
    for name in (entries[key] for key in _TYPE_KEYS if key in entries):
        if not isinstance(name, str) or name.removeprefix("mmdet.") not in allowed_types:
            raise UserError(
                f"{source} asks for the type {name!r}, which mmsan does not build from a file. "
                "If the class is your own, import its module first. If you trust the file, pass "
                "its config explicitly."
            )
    for key in map(str, entries):
        # mmengine dumps a config as Python source, and does not escape its keys.
        is_safe = key.isidentifier() if "type" in entries else repr(key) == f"'{key}'"
        if not is_safe or key in _TIMM_FILE_KEYS:
            raise UserError(f"{source} has the config key {key!r}, which mmsan does not build.")
    if "Timm" in entries.get("type", "") and {":", "/"} & set(str(entries.get("name"))):
        raise UserError(
            f"{source} asks for the timm model {entries['name']!r}, which mmsan does not build "
            "from a file: it must be one of timm's built-in architectures."
        )
