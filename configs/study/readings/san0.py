_base_ = "../san0.py"

# The paper's sizes as pixels of the network's input, scaled with the short side from 600 to 352.
model = dict(roi_head=dict(partitions=(94, 169), reference_size=128, patches_per_image=8))
