"""Necks: from a backbone's stages to the maps that the RPN and the RoI head read."""
