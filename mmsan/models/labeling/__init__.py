"""Boxes from image-level labels and frozen DINOv2 features, for ``mmsan label``."""
