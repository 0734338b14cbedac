"""Loading a config, and the steps that adapt it to the data and the run.

Each ``configure_*`` step returns a new config, and leaves its argument unchanged.
"""
