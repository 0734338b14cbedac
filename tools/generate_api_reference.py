"""Print docs/api.md, from the signatures and docstrings of the public API."""

import inspect
import re
from typing import Any

from mmsan import apis, ops
from mmsan.inference.result import DetectionResult

HEADER = """# API reference

`tools/generate_api_reference.py` writes this page from the docstrings. `mmsan.load` is
`mmsan.apis.load`. Invalid input raises `mmsan.UserError`. Messages go to the `logging` logger
`mmsan`.
"""


def format_signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def format_docstring(value: Any) -> str:
    """Convert Google-style sections to Markdown lists."""
    text = (inspect.getdoc(value) or "").replace("``", "`")
    text = re.sub(r"\n {8,}", " ", text)
    text = re.sub(r"(?m)^ {4}([\w*]+(?:, \w+)*): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^(\w+):\n *", r"**\1**\n\n", text).replace("\n    ", "\n")


def format_entry(name: str, value: Any) -> str:
    if not inspect.isclass(value):
        heading = f"## `{name}`" if name.startswith("mmsan") else f"### `{name}`"
        return f"{heading}\n\n`{format_signature(name, value)}`\n\n{format_docstring(value)}\n"
    methods = [
        format_entry(f"{value.__name__}.{key}", member)
        for key, member in vars(value).items()
        if inspect.isfunction(member) and (key == "__call__" or not key.startswith("_"))
    ]
    return "\n".join([f"## `{name}`\n\n{format_docstring(value)}\n", *methods])


def main() -> None:
    entries = {f"mmsan.apis.{name}": getattr(apis, name) for name in apis.__all__}
    entries["DetectionResult"] = DetectionResult
    entries |= {f"mmsan.ops.{name}": getattr(ops, name) for name in ops.__all__}
    print(HEADER, *(format_entry(*entry) for entry in entries.items()), sep="\n", end="")


if __name__ == "__main__":
    main()
