"""Annotation formats -> one validated annotation structure -> MMDetection datasets.

Reading imports no PyTorch, so ``mmsan check`` starts quickly. ``mmsan.models`` registers the
dataset and the sampler.
"""
