# The control for capacity: SAN0's extra layer, without its routing by size.
_base_ = "san0.py"

model = dict(roi_head=dict(partitions=()))
