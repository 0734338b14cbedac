"""Entry points of ``mmsan analyze``."""
