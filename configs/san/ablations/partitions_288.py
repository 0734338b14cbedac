_base_ = "../rfcn_r101_voc.py"

model = dict(roi_head=dict(partitions=(288,), reference_size=288))
