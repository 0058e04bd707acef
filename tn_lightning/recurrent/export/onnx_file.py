"""Writing a graph as ONNX, and running the file. Only this module needs the extra `onnx`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from .graph import STEPS, Graph, Run
from .program_file import Bounds, bounds_of

_NARROW = {ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.INT16}


def write(graph: Graph, steps: int, free: bool, path: Path) -> Bounds:
    """Trace the graph on some steps, with their number free or fixed, and save it."""
    with _AttentionOnFourAxes():
        result = torch.onnx.export(
            graph,
            graph.arguments(steps),
            input_names=[port.name for port in graph.inputs],
            output_names=[port.name for port in graph.outputs],
            dynamic_shapes=graph.dynamic_shapes(free),
            verbose=False,
        )
    assert result is not None and result.exported_program is not None
    written = result.model.graph
    for value, port in zip((*written.inputs, *written.outputs), graph.inputs + graph.outputs, strict=True):
        value.shape = ir.Shape([steps if axis == STEPS and not free else axis for axis in port.shape])
    for node in list(written.all_nodes()):
        node.metadata_props.clear()  # Stack traces, with the paths and the lines of the user's source.
        if node.op_type == "Where" and node.outputs[0].dtype in _NARROW:
            _widen(node)
    onnx.save(result.model_proto, path)
    return bounds_of(result.exported_program)


def load(path: Path) -> Run:
    """Return a function that runs the file in ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*flat: Tensor) -> list[Tensor]:
        feed = {port.name: each.numpy() for port, each in zip(session.get_inputs(), flat, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return run


def _widen(where: ir.Node) -> None:
    """Choose in int32, since ONNX Runtime has no Where for booleans and short integers."""
    (condition, *choices), (result,) = where.inputs, where.outputs
    assert where.graph is not None and result.dtype is not None
    casts = [ir.node("Cast", [each], {"to": int(ir.DataType.INT32)}) for each in choices]
    wide = ir.node("Where", [condition, *(cast.outputs[0] for cast in casts)])
    back = ir.node("Cast", wide.outputs, {"to": int(result.dtype)})
    ir.convenience.replace_nodes_and_values(
        where.graph, where, [where], [*casts, wide, back], [result], back.outputs
    )


class _AttentionOnFourAxes(TorchFunctionMode):
    """Gives attention without heads a leading axis, as torch's ONNX exporter refuses it on three."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention and len(args) >= 3 and args[0].ndim == 3:
            return func(*(each[None] for each in args[:3]), *args[3:], **kwargs or {})[0]
        return func(*args, **kwargs or {})
