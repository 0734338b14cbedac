"""Run an MMDetection tool with mmsan imported first.

Usage: python -m mmsan.cli.mmdet_tools SCRIPT [ARG...]

SCRIPT is a file, or a path under the tools directory that the mmdet package includes, such as
``analysis_tools/browse_dataset.py``.
"""

import runpy
import sys
from pathlib import Path

from mmsan.cli.process import import_models


def run_script(arguments: list[str]) -> None:
    """Run the script that ``arguments[0]`` names as ``__main__``, with the other arguments."""
    if not arguments or arguments[0].startswith("-"):
        sys.exit(__doc__)
    import_models()
    import mmdet

    tools_directory = Path(mmdet.__file__).parent / ".mim" / "tools"
    candidates = (Path(arguments[0]), tools_directory / arguments[0].removeprefix("tools/"))
    script = next((path for path in candidates if path.is_file()), None)
    if script is None:
        sys.exit(f"error: there is no script {arguments[0]}, here or in {tools_directory}")
    sys.argv = [str(script), *arguments[1:]]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    run_script(sys.argv[1:])
