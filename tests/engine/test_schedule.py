from fractions import Fraction

import pytest
import torch
from engine_stubs import RecorderHook, ScriptedMetric, train_stub
from mmengine.model import BaseModel
from mmengine.runner import Runner

from mmsan.engine.schedule import (
    BatchScaling,
    compute_batch_scaling,
    convert_schedulers,
    list_validation_points,
)

pytestmark = pytest.mark.usefixtures("no_plots")

EPOCHS = 6
SCORES = [0.5, 0.4, 0.4, 0.6, 0.1, 0.1]
PLATEAU = dict(type="ReduceOnPlateauLR", monitor="test/mAP", rule="greater", patience=1)
SCHEDULERS = [
    None,
    dict(type="ExponentialLR", gamma=0.5),
    dict(type="StepLR", step_size=2),
    dict(type="CosineRestartLR", periods=[3, 3], restart_weights=[1, 0.5], eta_min=0),
    dict(type="OneCycleLR", eta_max=1.0, total_steps=EPOCHS, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", begin=1, T_max=5, convert_to_iter_based=True),
    [dict(type="LinearLR", by_epoch=False, end=3), dict(type="MultiStepLR", milestones=[2, 5])],
    PLATEAU,
]


class ConstantModel(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, *inputs, mode):
        return {"loss": self.weight.sum()} if mode == "loss" else [{}]


def run_mmengine_loop(scheduler, work_dir):
    """Return the learning rates of mmengine's EpochBasedTrainLoop, at 2 iterations an epoch."""
    ScriptedMetric.results_to_report = iter(SCORES)
    loader = torch.utils.data.DataLoader([(0,), (1,)])
    Runner(
        ConstantModel(),
        str(work_dir),
        train_dataloader=loader,
        train_cfg=dict(by_epoch=True, max_epochs=EPOCHS),
        val_dataloader=loader,
        val_cfg={},
        val_evaluator=[ScriptedMetric()],
        optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.1)),
        param_scheduler=scheduler,
        default_hooks=dict(checkpoint=None),
        custom_hooks=[RecorderHook()],
    ).train()
    return RecorderHook.learning_rates


@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=lambda config: str(config)[:30])
def test_learning_rates_match_mmengine_across_resume(scenes, tmp_path, monkeypatch, scheduler):
    monkeypatch.setattr(Runner, "_log_env", lambda *_: None)
    expected = run_mmengine_loop(scheduler, tmp_path / "mmengine")
    options = {
        "train_cfg.max_iters": None,
        "train_cfg.max_epochs": EPOCHS,
        "train_cfg.val_interval": 1,
        "param_scheduler": [scheduler] if isinstance(scheduler, dict) else scheduler,
        "default_hooks.checkpoint.minutes": 0,
    }
    with pytest.raises(KeyboardInterrupt):
        train_stub(scenes, tmp_path, options, scores=SCORES, recorder=dict(crash_at=7))
    before = RecorderHook.learning_rates
    train_stub(scenes, tmp_path, options, scores=SCORES[3:], resume=True)
    assert before + RecorderHook.learning_rates == pytest.approx(expected)
    assert (len(set(expected)) > 1) == (scheduler is not None)


def test_sgd_scales_linearly_and_sees_the_same_images(scenes, tmp_path):
    options = {
        "optim_wrapper.optimizer.type": "SGD",
        "param_scheduler": [dict(type="MultiStepLR", by_epoch=False, milestones=[6], gamma=0.1)],
    }
    train_stub(scenes, tmp_path, options, batch_size=8)
    assert RecorderHook.learning_rates == pytest.approx([0.2, 0.2, 0.2, 0.02])


def test_lr_option_is_not_scaled(scenes, tmp_path):
    train_stub(scenes, tmp_path, batch_size=2, lr=0.03)
    assert RecorderHook.learning_rates == [0.03] * 16


@pytest.mark.parametrize(
    ("optimizer", "max_iters", "expected_iters", "expected_factor"),
    [
        ("SGD", 1600, 100, 16),
        ("AdamW", 16_000, 1000, 4),
        ("AdamW", 2000, 500, 2),
        ("AdamW", 300, 300, 1),
    ],
)
def test_batch_scaling_at_16_times_the_batch(optimizer, max_iters, expected_iters, expected_factor):
    scaling = compute_batch_scaling(dict(enable=True, base_batch_size=2), 32, optimizer, max_iters)
    assert scaling.convert_iterations(max_iters) == expected_iters
    assert scaling.lr_factor == expected_factor


def test_shorter_run_rescales_warmup_and_decay():
    configs = [
        dict(type="LinearLR", by_epoch=False, end=500),
        dict(type="MultiStepLR", milestones=[8, 11], end=12),
        dict(type="CosineAnnealingLR", by_epoch=False, begin=500, T_max=11_500),
        dict(type="ExponentialLR", gamma=0.5),
    ]
    identity = BatchScaling(2, Fraction(1), 1.0)
    warmup, decay, cosine, exponential = convert_schedulers(configs, identity, 1000, 120, 12_000)
    assert warmup["end"] == 12
    assert (decay["milestones"], decay["end"], decay["by_epoch"]) == ([80, 110], 120, False)
    assert (cosine["begin"], cosine["T_max"]) == (12, 108)
    assert exponential["gamma"] ** 120 == pytest.approx(0.5**12)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((10, None, 1, []), [10]),
        ((10, 3, 5, []), [6, 9, 10]),
        ((10, 5, 1, [(8, 1)]), [5, 7, 8, 9, 10]),
    ],
)
def test_list_validation_points(arguments, expected):
    assert list_validation_points(*arguments) == expected
