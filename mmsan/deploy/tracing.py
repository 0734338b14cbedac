"""Turning a PyTorch module into a self-contained ONNX model of standard operators."""

import io
import warnings
from typing import Any

import torch
from torch import Tensor

from mmsan.deploy.libraries import import_optional
from mmsan.deploy.onnx_file import ExportSpec
from mmsan.deploy.operators import FUNCTION_DOMAIN, NMS_FUNCTION
from mmsan.deploy.preprocessing import OUTPUT_NAMES, Preprocessing

# From this release, the exporter that is built on torch.export is PyTorch's default.
HAS_CURRENT_EXPORTER = torch.__version__ >= "2.9"
_CURRENT_OPSET, _TORCHSCRIPT_OPSET = 18, 17
_IR_VERSION = 8  # The lowest with these opsets, so that older runtimes open the file.
_MAX_FOLDED_ELEMENTS = 2**28  # High enough to fold every rearrangement of a weight.


def trace_model(spec: ExportSpec) -> Any:
    """Return ``spec``'s graph as an ONNX ``ModelProto``, without metadata.

    Raises:
        UserError: onnx or onnxscript is not installed.
    """
    inputs = spec.example if isinstance(spec.example, tuple) else (spec.example,)
    names = list(spec.dynamic_axes)
    export = _export_program if HAS_CURRENT_EXPORTER else _export_torchscript
    with torch.no_grad():
        model = export(
            spec, inputs, input_names=names[: len(inputs)], output_names=names[len(inputs) :]
        )
    for value in (*model.graph.input, *model.graph.output):
        for axis, name in spec.dynamic_axes[value.name].items():
            value.type.tensor_type.shape.dim[axis].dim_param = name
    _remove_debug_information(model.graph)
    model = _inline_functions(model, [NMS_FUNCTION])
    return prepend_preprocessing(model, spec.preprocessing) if spec.preprocessing else model


def prepend_preprocessing(model: Any, preprocessing: Preprocessing) -> Any:
    """Return ``model`` with one (height, width, 3) uint8 input, from which its inputs come."""
    onnx, graph = import_optional("onnx"), model.graph
    del graph.input[:]
    graph.input.append(
        onnx.helper.make_tensor_value_info("image", onnx.TensorProto.UINT8, ["height", "width", 3])
    )
    call = onnx.helper.make_node("Preprocess", ["image"], OUTPUT_NAMES, domain=FUNCTION_DOMAIN)
    graph.node.insert(0, call)
    return _inline_functions(model, preprocessing.format_functions())


def _inline_functions(model: Any, definitions: list[str]) -> Any:
    """Return ``model`` with its calls of these functions, in ONNX's text syntax, expanded."""
    parser, inliner = import_optional("onnx.parser"), import_optional("onnx.inliner")
    version = next(opset.version for opset in model.opset_import if not opset.domain)
    imports = f'"" : {version}, "{FUNCTION_DOMAIN}" : 1'
    header = f'<domain: "{FUNCTION_DOMAIN}", opset_import: [{imports}]>'
    model.functions.extend(parser.parse_function(header + text) for text in definitions)
    model = inliner.inline_local_functions(model)
    del model.opset_import[:]
    model.opset_import.add(domain="", version=version)
    model.ir_version = _IR_VERSION
    return model


def _export_program(spec: ExportSpec, inputs: tuple[Tensor, ...], **names: Any) -> Any:
    optimizer = import_optional("onnxscript.optimizer")
    dynamic_shapes = [
        dict.fromkeys(spec.dynamic_axes[name], torch.export.Dim.DYNAMIC)
        for name in names["input_names"]
    ]
    program = torch.export.export(spec.module, inputs, dynamic_shapes=dynamic_shapes, strict=False)
    exported: Any = torch.onnx.export(
        program, opset_version=_CURRENT_OPSET, dynamo=True, optimize=False, verbose=False, **names
    )
    optimizer.optimize(exported.model, input_size_limit=_MAX_FOLDED_ELEMENTS)
    return exported.model_proto


def _export_torchscript(spec: ExportSpec, inputs: tuple[Tensor, ...], **names: Any) -> Any:
    onnx = import_optional("onnx")
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings():
        # The tracer reports each check of a shape, and each constant that is created.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        torch.onnx.export(
            spec.module,
            inputs,
            buffer,
            dynamic_axes={name: dict(axes) for name, axes in spec.dynamic_axes.items()},
            opset_version=_TORCHSCRIPT_OPSET,
            **names,
        )
    return onnx.load_from_string(buffer.getvalue())


def _remove_debug_information(graph: Any) -> None:
    """The exporters record stack traces, which have the paths of the user's machine."""
    del graph.value_info[:]
    for item in (graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        item.ClearField("doc_string")
        item.ClearField("metadata_props")
