"""What tensorrt and ort-cuda do with formats that their libraries lack, with stand-ins for those."""

import json

import pytest

import edgekit
from edgekit.runtimes.backends import io_binding
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import FP4, FP8, FP32, INT5, INT8
from edgekit.runtimes.ir.formats import WeightFormat
from support.checkpoints import random_tokens, relative_error
from support.setups import stand_in

pytestmark = [pytest.mark.twin, pytest.mark.usefixtures("empty_cache")]
TOKENS = random_tokens(8)
NVFP4, BLOCK_FP8 = WeightFormat(FP4, 16, scale_type=FP8), WeightFormat(FP8, 128, scale_type=FP32)


@pytest.mark.parametrize("library", ["ort-cuda", "tensorrt"])
@pytest.mark.parametrize(
    "format", [BLOCK_FP8, NVFP4, WeightFormat(INT5, 64), WeightFormat(INT8, 64, has_two_stages=True)], ids=str
)
def test_the_backends_run_them(in_format, monkeypatch, library, format):
    stand_in(library, "", monkeypatch)
    with (
        edgekit.load(in_format(format), backend=library) as model,
        edgekit.load(in_format(format), backend="cpu") as own,
    ):
        assert relative_error(model.logits(TOKENS), own.logits(TOKENS)) < 0.05  # whose activations are INT8


@pytest.mark.parametrize("library", ["ort-cuda", "tensorrt"])
def test_the_memory_check_counts_what_they_hold(in_format, monkeypatch, library):
    stand_in(library, "", monkeypatch)
    monkeypatch.setenv("TWIN_CAPABILITY", "87")
    counted, check, bundle = set(), io_binding.check_fit, Bundle(in_format(BLOCK_FP8))
    monkeypatch.setattr(io_binding, "check_fit", lambda *sizes: counted.add(sizes[1]) or check(*sizes))
    edgekit.load(bundle.folder, backend=library).close()
    assert counted == {2 * sum(bundle.weights[name].codes.size for name in bundle.target.matrices)}


def test_tensorrt_builds_what_the_gpu_and_the_library_take(in_format, monkeypatch, empty_cache, caplog):
    def needs(format, version, capability):
        monkeypatch.setenv("TWIN_CAPABILITY", str(capability))
        module = stand_in("tensorrt_rtx" if version == "1.7" else "tensorrt", version, monkeypatch)
        module.state.least_group = 64 if version == "10.3" else 0
        edgekit.load(in_format(format), backend="tensorrt").close()
        newest = max(empty_cache.glob("engines/*/*/engines.json"), key=lambda path: path.stat().st_mtime_ns)
        return json.loads(newest.read_text())["needs"]

    assert needs(NVFP4, "11.4", 110) == ["FP4"] and needs(NVFP4, "10.7", 110) == ["groups under 64"]
    assert needs(NVFP4, "10.3", 87) == [] and "Trying again without groups under 64" in caplog.text
    assert needs(BLOCK_FP8, "1.7", 89) == ["FP8"] and needs(BLOCK_FP8, "1.7", 86) == []
    assert "they need FP8, which this GPU lacks" in caplog.text
