"""Checks of the graphs for TensorRT and ort-cuda that need no GPU."""

import importlib.util
import os

import ml_dtypes
import numpy as np
import onnx
import pytest

from edgekit.profiles.libraries import Commands
from edgekit.runtimes.backends.tensorrt.library import RTX, Library
from edgekit.runtimes.dialects.interface import MASKED, Shape
from edgekit.runtimes.ir.weights import as_floats
from support.twin_memory import cpu_session

IN_TENSORRT_10_3 = {
    *"Add Cast Concat Cos DequantizeLinear Div Exp Gather Identity Log MatMul Mul ReduceMean ReduceSum".split(),  # noqa: SIM905
    *"Equal Expand Flatten Floor Less Max Min ReduceMin Relu Softplus Where".split(),  # noqa: SIM905
    *"Reshape Shape Sigmoid Sin Slice Softmax Split Sqrt Sub Tanh TopK Transpose".split(),  # noqa: SIM905
}
"""Those that we use. Each is in onnx-tensorrt's table, and its changelog adds none of them after 10.0."""


def rtx_library():
    if not importlib.util.find_spec(RTX) and not os.environ.get("CI"):
        pytest.skip("TensorRT-RTX is not installed.")
    return Library(Commands(), only=RTX)


def assert_fits_tensorrt_10_3(path, group_sizes=(32, 64, 128)):
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 21)]
    assert {node.op_type for node in model.graph.node} <= IN_TENSORRT_10_3
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear":
            codes, scales = (constants[name] for name in node.input)
            assert len(codes.dims) == 2 and (onnx.numpy_helper.to_array(scales) > 0).all()
            assert (codes.data_type, len(scales.dims)) in ((onnx.TensorProto.INT4, 2), (onnx.TensorProto.INT8, 1))
            assert len(scales.dims) == 1 or codes.dims[0] // scales.dims[0] in group_sizes
        if node.op_type in ("ReduceMean", "ReduceSum", "TopK", "Split"):
            assert node.input[1] in constants


def without_fp4(model):
    """ONNX Runtime's CPU provider cannot dequantize FP4, whose values FP8 has too."""
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT4E2M1:
            values = onnx.numpy_helper.to_array(tensor).astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model.SerializeToString()


def logits_on_the_cpu(interface, path, tokens):
    """For a graph that appends to its cache, from an empty one."""
    rows, shape = np.arange(len(tokens)), Shape(len(tokens), len(tokens), interface.capacity)
    ports = interface.inputs | interface.caches
    inputs = {name: np.zeros(port.shape(shape), port.dtype) for name, port in ports.items()}
    inputs["mask"][:], inputs["mask.new"][:] = MASKED, np.where(rows <= rows[:, None], 0, MASKED)
    inputs |= {name: as_floats(interface.bundle.weights[table][tokens]) for name, table in interface.tables.items()}
    session = cpu_session(without_fp4(onnx.load(path)))
    return session.run(["logits"], inputs | {"positions": rows, "selected": rows})[0]
