# 1.92M images, with the learning rate divided by 10 after 1.28M.
_base_ = "voc_232k.py"

train_cfg = dict(max_iters=960_000)
own_data = dict(if_max_iters=960_000, epochs=17)
_base_.param_scheduler[1].milestones = [640_000]
