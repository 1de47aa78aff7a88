import functools

import pytest

import edgekit
from edgekit.exporters.quantization import mixed_precision
from support.checkpoints import edit_tensors, save_checkpoint
from support.variants import IDLE_CHANNELS, IDLE_LAYER, QUICK, TEXT, VARIANTS


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    """One layer and some channels have large weights and do next to nothing, so that magnitude would keep them."""
    folder = save_checkpoint(tmp_path_factory.mktemp("original"), "llama", num_hidden_layers=4, attention_bias=True)

    def idle(tensors):
        for name, tensor in tensors.items():
            if name.startswith(f"model.layers.{IDLE_LAYER}.") and name.endswith(("layernorm.weight", "bias")):
                tensor *= 0.01
        tensors["model.layers.0.mlp.up_proj.weight"][IDLE_CHANNELS] *= 1e-4
        tensors["model.layers.0.mlp.down_proj.weight"][:, IDLE_CHANNELS] *= 10

    edit_tensors(folder, idle)
    return folder


@pytest.fixture(scope="package")
def variants(original, tmp_path_factory):
    """By name, all from one export."""
    folder = tmp_path_factory.mktemp("variants")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixed_precision, "_LEAST_TOKENS", 0)
        edgekit.export(original, folder, calibrate=TEXT, variants=VARIANTS, **QUICK)
    return {name: folder / name for name in VARIANTS}


@pytest.fixture
def export(original, tmp_path):
    return functools.partial(edgekit.export, model=original, output=tmp_path / "out", calibrate=TEXT, **QUICK)
