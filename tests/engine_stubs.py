"""A trivial model, metric and hook, with which the training loop runs in milliseconds."""

import signal

import torch
from helpers import TINY
from mmdet.registry import HOOKS, METRICS, MODELS
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel

from mmsan import apis

NO_VALIDATION = dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator"))


@MODELS.register_module(force=True)
class StubModel(BaseModel):
    """Its step has no host synchronization, so any that occurs is the loop's."""

    def __init__(self, overflow_at=None):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
        self.overflow_at, self.call_count = overflow_at, 0

    def train_step(self, data, optim_wrapper):
        return super().train_step({"inputs": data["inputs"]}, optim_wrapper)

    def forward(self, inputs, mode, data_samples=None):
        if mode == "predict":
            return data_samples
        self.call_count += 1
        features = torch.randn(8, 4, device=inputs[0].device)
        features *= torch.inf if self.call_count == self.overflow_at else 1
        return {"loss_square": (self.norm(self.linear(features)).float() - 1).square().mean()}


@METRICS.register_module(force=True)
class ScriptedMetric(BaseMetric):
    """Each evaluation reports the next of ``results``, which is a number or a dict of metrics."""

    default_prefix = "test"
    results_to_report = iter(())

    def process(self, data_batch, data_samples):
        self.results.append(None)

    def compute_metrics(self, results):
        result = next(ScriptedMetric.results_to_report)
        return result if isinstance(result, dict) else {"mAP": result}


@HOOKS.register_module(force=True)
class RecorderHook(Hook):
    """Records each iteration's learning rate and images, and can interrupt the run."""

    def __init__(self, crash_at=None, signal_at=(None, None)):
        self.crash_at, self.signal_at = crash_at, signal_at
        RecorderHook.learning_rates, RecorderHook.batches = [], []

    def before_train_iter(self, runner, data_batch, **_):
        if runner.iter == self.crash_at:
            raise KeyboardInterrupt
        if runner.iter == self.signal_at[0]:
            signal.raise_signal(self.signal_at[1])
        RecorderHook.learning_rates.append(runner.optim_wrapper.get_lr()["lr"][0])
        RecorderHook.batches.append(data_batch)


def train_stub(data, work_dir, options=None, *, scores=None, hooks=(), recorder=None, **kwargs):
    """Train ``StubModel`` on 8 images, at batch size 4 and a constant learning rate of 0.1.

    It validates only if ``scores`` lists the results of the evaluations.
    """
    ScriptedMetric.results_to_report = iter(scores or ())
    defaults = {
        "model": dict(_delete_=True, type="StubModel"),
        "train_dataloader.dataset.data_root": str(data),
        "train_dataloader.dataset.splits": ["val"],
        "train_cfg.max_iters": 8,
        "train_cfg.val_interval": 2,
        "optim_wrapper.optimizer.lr": 0.1,
        "param_scheduler": None,
        "default_hooks.val_loss": None,
        "custom_hooks": [dict(type="RecorderHook", **(recorder or {})), *hooks],
    }
    validation = {
        "val_dataloader.dataset.data_root": str(data),
        "val_evaluator": dict(_delete_=True, type="ScriptedMetric"),
    }
    options = defaults | (NO_VALIDATION if scores is None else validation) | (options or {})
    if "model.overflow_at" in options:
        options["model"] = {**options["model"], "overflow_at": options.pop("model.overflow_at")}
    return apis.train(TINY, work_dir=work_dir, options=options, **kwargs)
