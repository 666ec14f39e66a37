import pytest
import torch
from torch import nn

from stillhouse.models.architectures import build_network
from stillhouse.models.classifier import Classifier
from stillhouse.models.spec import ModelSpec
from stillhouse.utils.errors import StillhouseError


def make_model_spec(timm_name, height=32, width=32):
    return ModelSpec(
        architecture=f"timm:{timm_name}",
        widths=(),
        strides=(),
        dropout=0.0,
        input_shape=(height, width, 3),
        fit="crop",
        classes=["a", "b"],
        mean=(128.0,) * 3,
        std=(64.0,) * 3,
        custom_directory="",
    )


@pytest.mark.parametrize("timm_name", ["fastvit_t8", "mobileone_s0", "repvgg_a0"])
def test_strided_pointwise_convolution_on_rgb_trains_on_contiguous_input(timm_name):
    network = build_network(make_model_spec(timm_name))
    convolution = next(
        module
        for module in network.modules()
        if isinstance(module, nn.Conv2d) and module.weight.shape[1:] == (3, 1, 1)
    )
    received_inputs = []
    convolution.register_forward_hook(lambda _, inputs, __: received_inputs.extend(inputs))

    logits = network(torch.randn(4, 3, 32, 32).contiguous(memory_format=torch.channels_last))

    # Checked before the backward pass, which would otherwise crash the test process on AVX2.
    assert received_inputs[0].is_contiguous()
    logits.square().sum().backward()
    assert convolution.weight.grad.isfinite().all()


@pytest.mark.parametrize(
    ("height", "width", "suggestion"), [(40, 40, "size: 48"), (32, 50, "size: [32, 64]")]
)
def test_size_that_is_not_a_multiple_of_the_patch_size_is_rejected(height, width, suggestion):
    with pytest.raises(StillhouseError, match="16×16 patch size") as raised:
        build_network(make_model_spec("vit_tiny_patch16_224", height, width))

    assert raised.value.reason == "size_not_multiple_of_patch"
    assert suggestion in str(raised.value)


def test_multiple_of_the_patch_size_is_accepted():
    network = build_network(make_model_spec("test_vit", 32, 64))

    logits = network(torch.zeros(1, 3, 32, 64))

    assert logits.shape == (1, 2)


def test_saved_model_with_partial_patches_still_loads(tmp_path):
    model_spec = make_model_spec("vit_tiny_patch16_224", 40, 40)
    network = build_network(model_spec, allow_partial_patches=True)
    Classifier(model_spec, [network]).save(tmp_path / "model.safetensors")

    model = Classifier.load(tmp_path / "model.safetensors")

    assert model.model_spec == model_spec
