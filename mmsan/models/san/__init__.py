"""The Scale Aware Network (Kim, Kang and Kim, ECCV 2018). Equation numbers are that paper's."""
