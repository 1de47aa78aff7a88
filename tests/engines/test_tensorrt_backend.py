"""Finding, building and capturing engines, with a stand-in for TensorRT."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import edgekit
from edgekit.profiles.files import FileRecord
from edgekit.runtimes.backends.tensorrt import runner
from support.checkpoints import edit_json
from support.drafting import use_drafter
from support.setups import stand_in

pytestmark = [pytest.mark.twin, pytest.mark.usefixtures("empty_cache")]


@pytest.fixture
def folder(bundles):
    return bundles("llama", format="tensorrt")


@pytest.fixture
def trt(monkeypatch):
    return stand_in("tensorrt", "10.16.2", monkeypatch)


def answer(folder, **options):
    with edgekit.load(folder, backend="tensorrt", **options) as model:
        return model.generate("Hi", max_tokens=12, draft="none").token_ids


def the_engine(cache):
    (path,) = cache.glob("engines/*/*/target.engine")
    return path


def test_engines_are_built_once_and_give_the_cpu_s_text(folder, trt, caplog):
    with edgekit.load(folder, backend="cpu") as model:
        assert answer(folder) == answer(folder) == model.generate("Hi", max_tokens=12).token_ids
    assert trt.state.builds == 1 and "do not serve" not in caplog.text


def test_an_upgrade_replaces_them_and_says_why(folder, trt, monkeypatch, empty_cache, caplog):
    stand_in("tensorrt", "10.3.0", monkeypatch)
    before = answer(folder)
    newer = stand_in("tensorrt", "11.4", monkeypatch)
    assert answer(folder) == before and newer.state.builds == 1 and the_engine(empty_cache)
    assert "built for library tensorrt 10.3.0, not tensorrt 11.4" in caplog.text


def test_another_power_mode_or_context_gets_its_own(folder, trt, monkeypatch, caplog):
    answer(folder)
    answer(folder, context=100)
    monkeypatch.setenv("TWIN_PROCESSORS", "8")
    answer(folder)
    monkeypatch.delenv("TWIN_PROCESSORS")
    answer(folder)
    assert trt.state.builds == 3
    assert "cache slots 768, not 384" in caplog.text and "(4 SMs), sm_90, not Host twin (8 SMs)" in caplog.text


def test_other_weights_get_their_own(folder, bundles, trt):
    answer(folder)
    answer(bundles("llama", "int8", format="tensorrt"))
    assert trt.state.builds == 2


def replace_engine(path, content):
    path.write_bytes(content)
    edit_json(path.with_name("engines.json"), files={"target": vars(FileRecord.of(path))})


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: os.truncate(path, 500), "target.engine has 500 bytes"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "target.engine does not match its hash"),
        (Path.unlink, "target.engine is missing"),
        (lambda path: path.with_name("engines.json").write_text("[1"), "engines.json is not valid"),
        (lambda path: replace_engine(path, b"foreign"), "refuses target.engine on this GPU. The engine plan file"),
        (lambda path: replace_engine(path, path.read_bytes().replace(b"chances", b"chancez")), "of another graph"),
    ],
)
def test_a_damaged_or_foreign_engine_is_built_again(folder, trt, empty_cache, caplog, damage, reason):
    expected = answer(folder)
    damage(the_engine(empty_cache))
    assert answer(folder) == expected and trt.state.builds == 2
    assert reason in caplog.text


@pytest.mark.parametrize("rows", [1, 8, 256])
def test_an_engine_that_writes_nonsense_at_one_size_is_refused(folder, trt, rows):
    trt.state.wrong_at = rows
    with pytest.raises(edgekit.BackendError, match="does not reproduce the logits"):
        answer(folder)


@pytest.mark.parametrize(("capability", "chosen"), [(89, "tensorrt_rtx"), (87, "tensorrt"), (90, "tensorrt")])
def test_tensorrt_rtx_is_taken_only_on_its_own_gpus(folder, trt, monkeypatch, capability, chosen):
    stand_in("tensorrt_rtx", "1.7", monkeypatch)
    monkeypatch.delenv("EDGEKIT_TENSORRT")
    monkeypatch.setenv("TWIN_CAPABILITY", str(capability))
    with edgekit.load(folder, backend="tensorrt") as model:
        assert model._session.backend.kernels.split()[0] == chosen


def test_a_new_engine_that_does_not_load_is_an_error(folder, trt):
    trt.state.loads = False
    with pytest.raises(edgekit.BackendError, match=r"tensorrt 10\.16\.2 refuses target\.engine on this GPU"):
        answer(folder)


def test_the_primitive_form_serves_where_the_fused_one_does_not(folder, trt, monkeypatch, caplog):
    def kernels():
        with edgekit.load(folder, backend="tensorrt") as model:
            return model._session.backend.kernels

    assert kernels() == "tensorrt 10.16.2, fused attention"
    monkeypatch.setenv("EDGEKIT_TENSORRT_FUSED", "0")
    assert kernels().endswith("primitive attention")
    monkeypatch.delenv("EDGEKIT_TENSORRT_FUSED")
    stand_in("tensorrt", "11.0", monkeypatch).state.fused_builds = False
    assert kernels() == "tensorrt 11.0, primitive attention"
    assert "No fused kernel was found. Trying again without" in caplog.text


@pytest.mark.parametrize("capturable", [True, False])
def test_steps_are_captured_where_they_can_be(folder, trt, capturable):
    expected = answer(folder)
    trt.state.capturable, trt.state.runs, trt.state.captures = capturable, 0, 0
    assert answer(folder) == expected
    assert (trt.state.captures, trt.state.runs) == ((1, 4) if capturable else (0, 12))


def test_the_oldest_captures_make_room(folder, trt, monkeypatch):
    monkeypatch.setattr(runner, "_MOST_CAPTURES", 2)
    with edgekit.load(folder, backend="tensorrt") as model:
        plain = model.generate("abcabc", max_tokens=60, draft="none").token_ids
        use_drafter(model)
        assert model.generate("abcabc", max_tokens=60, remember=False).token_ids == plain
        assert len(model._session.backend._runner._captures) == 2 < trt.state.captures


def test_engines_in_the_bundle_need_no_build(checkpoints, tmp_path, monkeypatch, empty_cache):
    rtx = stand_in("tensorrt_rtx", "1.7", monkeypatch)
    folder = edgekit.export(checkpoints("llama"), tmp_path / "out", format="tensorrt", engines=True, warm_seconds=0)
    assert answer(shutil.move(folder, tmp_path / "moved"), trust_engines=True) and rtx.state.builds == 1
    assert [path.read_bytes() for path in empty_cache.glob("kernels/*/target.kernels")] == [b"kernels"]


@pytest.mark.parametrize("backend", ["auto", "tensorrt"])
def test_they_are_never_loaded_unless_they_are_trusted(checkpoints, tmp_path, monkeypatch, caplog, backend):
    stand_in("tensorrt_rtx", "1.7", monkeypatch)
    folder = edgekit.export(checkpoints("llama"), tmp_path / "out", format="tensorrt", engines=True, warm_seconds=0)
    loaded, start = [], runner.Runner.__init__

    def recording(runner, library, device, engines, *others):
        loaded.append(engines.folder)
        start(runner, library, device, engines, *others)

    monkeypatch.setattr(runner.Runner, "__init__", recording)
    edgekit.load(folder, backend=backend).close()
    assert loaded and not any(path.is_relative_to(folder) for path in loaded)
    assert "load only with --trust-engines" in caplog.text


def test_libraries_that_are_absent_old_or_broken(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(edgekit.BackendError, match=r"needs the Python module tensorrt\. Run `.*tensorrt-cu13`"):
        answer(folder)
    stand_in("tensorrt", "8.6.2", monkeypatch)
    with pytest.raises(edgekit.BackendError, match=r"8\.6\.2 is older than 10\.3"):
        answer(folder)
    monkeypatch.delitem(sys.modules, "tensorrt")
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvdla_compiler.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(edgekit.BackendError, match=r"installed, but cannot be imported \(libnvdla_compiler"):
        answer(folder)


@pytest.mark.parametrize(("name", "version"), [("tensorrt", "10.3"), ("tensorrt", "11"), ("tensorrt_rtx", "")])
def test_every_call_fits_the_real_bindings(bundles, monkeypatch, tmp_path, name, version):
    bindings = Path(os.environ.get("EDGEKIT_TEST_TENSORRT", "absent"), version)
    if version and not bindings.exists() and not os.environ.get("CI"):
        pytest.skip("`make test-twin` installs TensorRT's bindings.")
    module = stand_in(name, f"{version or 1}.0", monkeypatch)
    for quant in ("int4", "fp32", "int4"):
        answer(bundles("llama", quant))
    calls = [*module.calls, *((kind, each, None) for kind, members in module.enums.items() for each in members.split())]
    assert len(calls) > 20

    def misfits(calls):
        script = Path(__file__).parents[1] / "oracles/tensorrt_signatures.py"
        environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
        command = [sys.executable, script, json.dumps(calls), *([bindings, tmp_path] if version else [])]
        return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)

    wrong = [["Builder", "build_engine", []], ["IExecutionContext", "set_input_shape", ["int", "tuple"]]]
    assert misfits(calls + wrong) == wrong
