"""Evaluation protocols, error analysis and the detections file. Only ``metrics`` needs PyTorch."""
