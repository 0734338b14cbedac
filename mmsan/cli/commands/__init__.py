"""The subcommands. A module defines their arguments, calls the API and prints the result.

Imports of the API are inside the functions, because PyTorch takes seconds to load.
"""
