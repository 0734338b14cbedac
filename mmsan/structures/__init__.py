"""Annotations, ground truth, detections and box arithmetic, as NumPy arrays."""
