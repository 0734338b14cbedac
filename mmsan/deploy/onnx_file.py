"""What goes into an ONNX file. ``docs/export.md`` specifies its inputs, outputs and metadata."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from mmsan.deploy.preprocessing import Preprocessing

FORMAT_KEY, FORMAT_VERSION = "mmsan_format", 1
PRODUCER = "mmsan"


class ExportSpec(NamedTuple):
    """What a model family exports.

    Attributes:
        module: The network.
        example: The input, or the inputs, to trace ``module`` with.
        dynamic_axes: The names of its inputs and then of its outputs, each with its dynamic axes.
        metadata: The family's entries of the file's metadata.
        generate_inputs: A BGR image -> inputs of the graph, for calibrating int8 quantization.
        preprocessing: If set, the graph takes an image, and computes ``module``'s inputs from it.
        float_layers: int8 quantization skips the layers whose names contain one of these.
    """

    module: nn.Module
    example: Tensor | tuple[Tensor, ...]
    dynamic_axes: Mapping[str, Mapping[int, str]]
    metadata: Mapping[str, Any]
    generate_inputs: Callable[[np.ndarray], Iterator[np.ndarray]]
    preprocessing: Preprocessing | None = None
    float_layers: tuple[str, ...] = ()


def serialize_model(model: Any, metadata: Mapping[str, Any]) -> bytes:
    """Return the file's content: an ONNX ``ModelProto`` with ``metadata`` as JSON values."""
    model.producer_name = PRODUCER
    for key, value in {FORMAT_KEY: FORMAT_VERSION, **metadata}.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    return model.SerializeToString()
