"""Reading and writing checkpoints, and loading their weights into a model."""

import mmsan.compat  # noqa: F401
