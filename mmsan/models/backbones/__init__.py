"""Backbones. Each reports the channels and strides of its outputs."""
