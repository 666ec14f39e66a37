"""What an .onnx path holds when there is no model for it, since DVC requires every output."""

from pathlib import Path

from stillhouse.utils.errors import StillhouseError

_OVERSIZE_MESSAGE = "This model exceeds ONNX's limit of 2 GiB. Use its .safetensors file."
_INT8_MESSAGE = "In int8 this model loses too much accuracy. Use the file without -int8."
# A runtime names this unknown operator when it refuses to load the graph.
_OVERSIZE_OPERATOR = "ModelExceeds2GiB_UseSafetensorsFile"
_OPERATOR_DOMAIN = "stillhouse"
_MAX_PLACEHOLDER_BYTES = 1024

# Stillhouse 0.2.0 wrote these messages as text files. The graph has its message as a doc string.
_REASONS_BY_MESSAGE = {_OVERSIZE_MESSAGE: "no_onnx_file", _INT8_MESSAGE: "int8_not_available"}


def build_oversize_placeholder() -> bytes:
    """Return a valid ONNX graph that no runtime can execute, so it cannot pass for a model."""
    from onnx import TensorProto, helper  # `reject_placeholder` does not need this slow import

    graph = helper.make_graph(
        [helper.make_node(_OVERSIZE_OPERATOR, ["images"], ["logits"], domain=_OPERATOR_DOMAIN)],
        "placeholder",
        [helper.make_tensor_value_info("images", TensorProto.UINT8, ["N", "H", "W", "C"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", "classes"])],
    )
    model = helper.make_model(
        graph,
        doc_string=_OVERSIZE_MESSAGE,
        ir_version=8,
        opset_imports=[helper.make_opsetid(_OPERATOR_DOMAIN, 1)],
    )
    return model.SerializeToString()


def reject_placeholder(path: Path) -> None:
    """Raise StillhouseError if an export stage wrote the file at `path` instead of a model."""
    if path.stat().st_size > _MAX_PLACEHOLDER_BYTES:
        return
    content = path.read_bytes()
    for message, reason in _REASONS_BY_MESSAGE.items():
        if message.encode() in content:
            raise StillhouseError(f"{path}: {message}", reason=reason) from None
