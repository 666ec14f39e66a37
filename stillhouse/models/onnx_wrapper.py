"""Wrapping an external ONNX classifier in the input and output of Stillhouse's own models."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter
from onnx.compose import add_prefix

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.training import OnnxConfig
from stillhouse.models.onnx_runtime import build_metadata

MIN_OPSET_VERSION = 13  # the oldest with every operator that the wrapper adds
MIN_IR_VERSION = 7  # the oldest that supports MIN_OPSET_VERSION


class OnnxGraphBuilder:
    """Builds a sequence of ONNX nodes, each of which reads the output of the previous one."""

    def __init__(self, input_name: str) -> None:
        self.input_name = input_name
        self.output_name = input_name
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []

    def add_node(self, op_type: str, *constants: np.ndarray | None, **attributes: Any) -> None:
        """Append a node whose further inputs are `constants`. None omits an optional input."""
        output_name = f"{self.input_name}.{len(self.nodes)}"
        input_names = [self.output_name]
        for index, constant in enumerate(constants):
            if constant is None:
                input_names.append("")
            else:
                input_names.append(f"{output_name}.{index}")
                self.initializers.append(numpy_helper.from_array(constant, input_names[-1]))
        self.nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        self.output_name = output_name

    def build_nodes(self, output_name: str) -> list[onnx.NodeProto]:
        """Return the nodes, with the final result named `output_name`."""
        return [*self.nodes, helper.make_node("Identity", [self.output_name], [output_name])]


def wrap_onnx_model(
    model: onnx.ModelProto, onnx_config: OnnxConfig, dataset: PreparedDataset
) -> bytes:
    """Return `model`, serialized, as a graph from uint8 `images` to `logits` in dataset order.

    Raises:
        ValueError: If `onnx_config` does not fit the model or the dataset.
    """
    opset_version = next(
        opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")
    )
    if opset_version < MIN_OPSET_VERSION:
        model = version_converter.convert_version(model, MIN_OPSET_VERSION)
    model = add_prefix(model, "inner/")
    graph = model.graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializer_names]
    if len(inputs) != 1:
        raise ValueError(f"it has {len(inputs)} inputs, not one batch of images")

    image_shape = dataset.image_shape
    preprocessing = _build_preprocessing(inputs[0].type.tensor_type, onnx_config, image_shape)
    postprocessing = _build_postprocessing(graph.output[0].name, onnx_config, dataset.classes)
    logits_shape: list[str | int] = ["N", len(dataset.classes)]
    wrapped_graph = helper.make_graph(
        nodes=[
            *preprocessing.build_nodes(inputs[0].name),
            *graph.node,
            *postprocessing.build_nodes("logits"),
        ],
        name="teacher",
        inputs=[helper.make_tensor_value_info("images", TensorProto.UINT8, ["N", *image_shape])],
        outputs=[helper.make_tensor_value_info("logits", TensorProto.FLOAT, logits_shape)],
        initializer=[*preprocessing.initializers, *graph.initializer, *postprocessing.initializers],
    )
    model.graph.CopyFrom(wrapped_graph)
    model.ir_version = max(model.ir_version, MIN_IR_VERSION)
    metadata = build_metadata(
        dataset.classes, dataset.fit, image_shape[:2], bit_depth=dataset.bit_depth
    )
    helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _resolve_input_shape(
    input_type: onnx.TypeProto.Tensor, layout: str, image_shape: tuple[int, int, int]
) -> tuple[int, int, int]:
    """Return the (H, W, C) that the model takes. A dynamic axis takes the dataset's size."""
    batch_size, *sizes = (axis.dim_value for axis in input_type.shape.dim)  # 0 if dynamic
    if batch_size > 0:
        raise ValueError(
            f"it takes exactly {batch_size} image(s): export it with a dynamic batch axis"
        )
    if len(sizes) != (1 if layout == "flat" else 3):
        raise ValueError(f"its input is N×{'×'.join(map(str, sizes))}, not {layout}")
    if layout == "flat":
        return image_shape
    axis_sizes = dict(zip(layout[1:], sizes, strict=True))
    image_height, image_width, image_channels = image_shape
    channels = axis_sizes["C"] or image_channels
    is_grayscale_to_rgb = (image_channels, channels) == (1, 3)
    if channels != image_channels and not is_grayscale_to_rgb:
        raise ValueError(f"as {layout} it takes {channels} channel(s), not {image_channels}")
    return axis_sizes["H"] or image_height, axis_sizes["W"] or image_width, channels


def _build_preprocessing(
    input_type: onnx.TypeProto.Tensor, onnx_config: OnnxConfig, image_shape: tuple[int, int, int]
) -> OnnxGraphBuilder:
    image_height, image_width, image_channels = image_shape
    height, width, channels = _resolve_input_shape(input_type, onnx_config.layout, image_shape)
    if not {len(onnx_config.mean), len(onnx_config.std)} <= {1, channels}:
        raise ValueError(f"mean and std need 1 or {channels} value(s) each")
    channel_indices = np.arange(channels) % image_channels  # repeats grayscale for an RGB model
    if onnx_config.channels == "BGR":
        channel_indices = channel_indices[::-1]

    builder = OnnxGraphBuilder("images")
    builder.add_node("Cast", to=TensorProto.FLOAT)
    builder.add_node("Gather", channel_indices, axis=3)
    builder.add_node("Div", np.array(onnx_config.divide, np.float32))
    builder.add_node("Sub", np.array(onnx_config.mean, np.float32))
    builder.add_node("Div", np.array(onnx_config.std, np.float32))
    builder.add_node("Transpose", perm=[0, 3, 1, 2])
    if (height, width) != (image_height, image_width):
        # Resize floors size * scale. Adding 0.25 keeps a rounding error from dropping a pixel.
        scales = [1, 1, (height + 0.25) / image_height, (width + 0.25) / image_width]
        builder.add_node("Resize", None, np.array(scales, np.float32), mode="linear")
    if onnx_config.layout == "NHWC":
        builder.add_node("Transpose", perm=[0, 2, 3, 1])
    elif onnx_config.layout == "flat":
        builder.add_node("Flatten")
    builder.add_node("Cast", to=input_type.elem_type)
    return builder


def _build_postprocessing(
    output_name: str, onnx_config: OnnxConfig, dataset_classes: list[str]
) -> OnnxGraphBuilder:
    model_classes = [str(name) for name in onnx_config.classes]
    missing_classes = [name for name in dataset_classes if name not in model_classes]
    if missing_classes:
        raise ValueError(f"classes lacks {', '.join(missing_classes)}, which the dataset has")
    builder = OnnxGraphBuilder(output_name)
    builder.add_node("Cast", to=TensorProto.FLOAT)
    builder.add_node("Flatten")
    if onnx_config.output == "probabilities":
        builder.add_node("Max", np.array(1e-30, np.float32))  # avoids log(0)
        builder.add_node("Log")
    class_indices = np.array([model_classes.index(name) for name in dataset_classes])
    builder.add_node("Gather", class_indices, axis=1)
    return builder
