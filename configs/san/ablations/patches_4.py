_base_ = "../rfcn_r101_voc.py"

model = dict(roi_head=dict(patches_per_image=2))  # A batch has 2 images.
