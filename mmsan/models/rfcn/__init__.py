"""R-FCN (Dai et al., 2016) and Deformable R-FCN (Dai et al., 2017)."""
