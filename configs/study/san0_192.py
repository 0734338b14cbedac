# SAN0 with its partitions scaled to short side 192, for the command in docs/study.md.
_base_ = "san0.py"

model = dict(roi_head=dict(partitions=(82, 147)))
