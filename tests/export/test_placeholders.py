import onnx
import onnxruntime
import pytest

import stillhouse
from stillhouse.export.placeholders import build_oversize_placeholder
from stillhouse.utils.errors import StillhouseError

# The text files that Stillhouse 0.2.0 wrote.
LEGACY_INT8 = b"In int8 this model loses too much accuracy. Use the file without -int8.\n"
LEGACY_OVERSIZE = b"This model exceeds ONNX's limit of 2 GiB. Use its .safetensors file.\n"


def test_oversize_placeholder_is_valid_onnx():
    onnx.checker.check_model(build_oversize_placeholder())


def test_runtime_names_the_cause_when_it_refuses_the_oversize_placeholder():
    with pytest.raises(Exception, match="ModelExceeds2GiB"):
        onnxruntime.InferenceSession(build_oversize_placeholder())


@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        (build_oversize_placeholder(), "no_onnx_file"),
        (LEGACY_OVERSIZE, "no_onnx_file"),
        (LEGACY_INT8, "int8_not_available"),
    ],
    ids=["oversize", "legacy oversize", "legacy int8"],
)
def test_predict_explains_a_placeholder(tmp_path, content, expected_reason):
    path = tmp_path / "model.onnx"
    path.write_bytes(content)

    with pytest.raises(StillhouseError) as raised:
        stillhouse.predict(path, tmp_path)

    assert raised.value.reason == expected_reason
