import inspect
import json

import numpy as np
import pytest
import torch
from helpers import ROOT, run_python

from mmsan.config.loading import load_config
from mmsan.config.paths import list_builtin_configs

latest_torch_only = pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch 2.16")
HEAVY_MODULES = ["matplotlib", "scipy", "torch._dynamo", "torch.distributed.fsdp"]
CODE = f"""
import builtins, gc, json, sys
original_import = builtins.__import__
import mmsan.models
from mmsan.compat.lazy_imports import import_timm
from mmdet import registry
from mmengine.registry import Registry

timm = import_timm()
state = dict(is_restored=builtins.__import__ is original_import and gc.isenabled())
state["imported"] = [name for name in {HEAVY_MODULES} if name in sys.modules]
state["has_varlen"] = getattr(getattr(timm.layers, "attention_flex", None), "has_varlen", None)
state["types"] = [
    name
    for value in vars(registry).values()
    if isinstance(value, Registry)
    for name in [*value.module_dict, *(value.parent.module_dict if value.parent else ())]
]
state["optimizer"] = registry.OPTIMIZERS.get("ZeroRedundancyOptimizer").__mro__[1].__module__
from mmengine.model import MMFullyShardedDataParallel
state["wrapper"] = MMFullyShardedDataParallel.__mro__[1].__name__
print(json.dumps(state))
"""


@pytest.fixture(scope="module")
def state():
    """What a new interpreter holds after ``import mmsan.models``."""
    return json.loads(run_python(CODE, ROOT).splitlines()[-1])


def collect_types(value):
    if isinstance(value, dict):
        return {value.get("type")} | collect_types(list(value.values()))
    if isinstance(value, list | tuple):
        return set().union(*map(collect_types, value))
    return set()


@latest_torch_only
def test_import_defers_heavy_modules(state):
    assert state["imported"] == []


def test_import_restores_interpreter_state(state):
    assert state["is_restored"]


@latest_torch_only
def test_deferred_signature_matches_real_one(state):
    from torch.nn.attention.varlen import varlen_attn

    assert state["has_varlen"]
    assert {"scale", "window_size", "enable_gqa"} <= set(inspect.signature(varlen_attn).parameters)


def test_deferred_classes_resolve_to_real_classes(state):
    assert state["optimizer"].startswith("torch.distributed.optim")
    assert state["wrapper"] == "FullyShardedDataParallel"


def test_deferred_function_forwards_call():
    from mmdet.models.task_modules.assigners import hungarian_assigner

    _, columns = hungarian_assigner.linear_sum_assignment(np.array([[5, 1], [1, 5]]))
    assert columns.tolist() == [1, 0]


def test_import_registers_every_type_in_builtin_configs(state):
    types = collect_types([load_config(name).to_dict() for name in list_builtin_configs()])
    assert {"ResumableLoop", "CalibrationHook", "DisCNN"} <= types
    unregistered = {name.removeprefix("mmdet.") for name in types - {None}} - set(state["types"])
    assert unregistered <= {"nms", "soft_nms", "RoIAlign", "RoIPool"}  # mmcv.ops has these.
