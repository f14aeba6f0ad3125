"""A model as an ONNX graph."""

import json
from io import BytesIO
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.core import activations, convolution, layers, normalisation
from mnist_bp.inference.export.programs import trace_onnx
from mnist_bp.inference.export.weights import (
    OUTPUT_SCALING,
    SCALING,
    create_unsupported_error,
    describe_columns,
    describe_outputs,
    get_export_arrays,
    get_export_dtype,
    get_onnx_output_names,
    list_members,
    split_pixel_indices,
)
from mnist_bp.inference.predictor import Predictor
from mnist_bp.support.extras import require

#: Maps the name of a user's activation to the equivalent ONNX operator.
ONNX_OPERATORS: dict[str, str] = {}
ONNX_OPSET, ONNX_IR_VERSION = 13, 7  # supported by all current runtimes
_ONNX_FLOAT32, _ONNX_FLOAT64 = 1, 11  # onnx.TensorProto.FLOAT and DOUBLE

_OPERATORS: dict[type, str] = {
    activations.ReLU: "Relu",
    activations.Sigmoid: "Sigmoid",
    activations.Tanh: "Tanh",
    activations.LeakyReLU: "LeakyRelu",
    activations.Softmax: "Softmax",
    activations.Linear: "Identity",
}


def write_onnx(model: Predictor, file: BytesIO) -> None:
    """From `images` (n x inputs, in the training data's units) to `logits` and `activations`, or else to `values`."""
    metadata: dict[str, Any] = describe_columns(model) | describe_outputs(model)
    fill = metadata.pop("fill", None)
    exported = _build_model(model, fill) if model.has_topology else trace_onnx(model)
    for name, names in metadata.items():
        exported.metadata_props.add(key=name, value=json.dumps(names))
    file.write(exported.SerializeToString())


def _build_model(model: Predictor, fill: NDArray | None) -> Any:
    topology, graph, x, dtype = model.topology, _Graph(), "images", get_export_dtype(model)
    if fill is not None:
        x = graph.add_node("Where", graph.add_node("IsNaN", x), fill, x)
    logits = [_add_logits(graph, member, x) for member in list_members(model)]
    z = graph.add_node("Mean", *logits) if len(logits) > 1 else logits[0]
    a = graph.add_activation(topology.output, topology.output_activation, z)
    output_dtype: type = np.float32
    if scaling := get_export_arrays(model, folds_scaling=dtype is np.float32).get(OUTPUT_SCALING):
        a = graph.add_node("Cast", a, to=_ONNX_FLOAT64) if dtype is np.float64 else a
        a, output_dtype = graph.add_node("Add", graph.add_node("Mul", a, scaling["scale"]), scaling["offset"]), dtype
    output_names = get_onnx_output_names(model)
    for name in output_names:
        graph.add_node("Identity", z if name == "logits" else a, output=name)
    onnx = require("onnx", "onnx", "export to .onnx")

    def describe_tensor(name: str, columns: int, dtype: type) -> Any:
        return onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["n", columns]
        )

    outputs = [describe_tensor(name, topology.sizes[-1], output_dtype) for name in output_names]
    inputs = [describe_tensor("images", model.transform.size, dtype)]
    nodes = [onnx.helper.make_node(*arguments, **attributes) for *arguments, attributes in graph.nodes]
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    onnx_graph = onnx.helper.make_graph(nodes, "mnist-bp", inputs, outputs, constants)
    opsets = [onnx.helper.make_opsetid("", ONNX_OPSET)]
    return onnx.helper.make_model(
        onnx_graph, opset_imports=opsets, ir_version=ONNX_IR_VERSION, producer_name="mnist-bp"
    )


class _Graph:
    def __init__(self) -> None:
        #: Each node's operator, inputs, outputs and attributes.
        self.nodes: list[tuple[str, list[str], list[str], dict[str, Any]]] = []
        self.constants: dict[str, NDArray] = {}

    def add_node(self, operator: str, *inputs: str | NDArray | float, output: str = "", **attributes: Any) -> str:
        """Each input is an earlier output's name, or a constant."""
        output = output or f"{operator}{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._add_constant(each) for each in inputs]
        self.nodes.append((operator, names, [output], attributes))
        return output

    def _add_constant(self, value: NDArray | float) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        return name

    def add_activation(self, name: str, f: activations.Activation, z: str) -> str:
        if operator := ONNX_OPERATORS.get(name, _OPERATORS.get(type(f))):
            return self.add_node(operator, z)
        if type(f) is activations.SiLU:
            return self.add_node("Mul", z, self.add_node("Sigmoid", z))
        if type(f) is activations.GELU:
            erf = self.add_node("Erf", self.add_node("Div", z, sqrt(2)))
            return self.add_node("Mul", self.add_node("Mul", z, 0.5), self.add_node("Add", erf, 1.0))
        raise create_unsupported_error(".onnx", f"the activation {name!r}", ".npz, .mat or .pt")


def _add_logits(graph: _Graph, model: Predictor, images: str) -> str:
    """Runtimes lack float64 kernels for most layers, so float64 inputs are standardised first and then narrowed."""
    topology, is_float64 = model.topology, get_export_dtype(model) is np.float64
    arrays = get_export_arrays(model, folds_scaling=not is_float64)
    if SCALING in arrays:
        images = graph.add_node(
            "Mul", graph.add_node("Sub", images, arrays[SCALING]["offset"]), arrays[SCALING]["gain"]
        )
    if is_float64:
        images = graph.add_node("Cast", images, to=_ONNX_FLOAT32)
    external = iter(pixels for pixels in split_pixel_indices(model) if len(pixels))
    x, is_planar, inputs = images, False, {}
    if topology.external:  # the first layer's own units are zeros
        zeros = graph.add_node("Gather", images, np.zeros(max(1, topology.sizes[0]), np.int64), axis=1)
        x = graph.add_node("Mul", zeros, 0.0) if topology.sizes[0] else ""
    for name, layer in topology.stack.items():
        layer_arrays = {key: array.astype(np.float32) for key, array in arrays.get(name, {}).items()}
        if not type(layer).__module__.startswith("mnist_bp.core"):
            raise create_unsupported_error(".onnx", f"the layer {name!r}, which is your own")
        inputs[name] = x
        match layer:
            case convolution.Unflatten(outputs=size):
                x, is_planar = graph.add_node("Reshape", x, np.array([-1, size.channels, *size[:2]], np.int64)), True
            case convolution.Convolution(windows=windows):
                x = graph.add_node(
                    "Conv", x, *layer_arrays.values(), strides=[windows.stride] * 2, pads=[windows.padding] * 4
                )
            case layers.Dense():
                x, is_planar = graph.add_node("Flatten", x) if is_planar else x, False
                x = graph.add_node("Gemm", x, *layer_arrays.values(), transB=1)
            case layers.Activate(f=f):
                x = graph.add_activation(topology.hidden, f, x)
            case layers.External():
                gathered = graph.add_node("Gather", images, next(external), axis=1)
                x = graph.add_node("Concat", gathered, x, axis=1) if x else gathered
            case convolution.Pooling(windows=windows):
                operator = "MaxPool" if isinstance(layer, convolution.MaxPooling) else "AveragePool"
                x = graph.add_node(operator, x, kernel_shape=[windows.kernel_size] * 2, strides=[windows.stride] * 2)
            case convolution.GlobalAveragePooling() if is_planar:
                x = graph.add_node("GlobalAveragePool", x)
            case layers.Shortcut():
                x = graph.add_node("Add", x, inputs[topology.shortcuts[name]])
            case normalisation.BatchNorm():
                x = graph.add_node("BatchNormalization", x, *layer_arrays.values(), epsilon=normalisation.EPSILON)
            case normalisation.LayerNorm():
                x = _add_layer_norm(graph, x, layer_arrays, is_planar)
    return x


def _add_layer_norm(graph: _Graph, x: str, layer_arrays: dict[str, NDArray], is_planar: bool) -> str:
    axes, shape = ([1, 2, 3], (-1, 1, 1)) if is_planar else ([1], (-1,))
    centered = graph.add_node("Sub", x, graph.add_node("ReduceMean", x, axes=axes))
    variance = graph.add_node("ReduceMean", graph.add_node("Mul", centered, centered), axes=axes)
    x_hat = graph.add_node(
        "Div", centered, graph.add_node("Sqrt", graph.add_node("Add", variance, normalisation.EPSILON))
    )
    return graph.add_node(
        "Add", graph.add_node("Mul", x_hat, layer_arrays["gain"].reshape(shape)), layer_arrays["shift"].reshape(shape)
    )
