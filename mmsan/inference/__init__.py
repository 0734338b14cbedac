"""The detector that users call: its inputs, results, tiling and output files.

Only ``building`` and ``result`` import PyTorch, so that an exported model runs without it.
"""
