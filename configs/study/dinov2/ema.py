_base_ = "base.py"

custom_hooks = [dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=0.01, gamma=60)]
