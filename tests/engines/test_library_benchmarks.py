"""The rehearsal has neither library, so gpu-check's benchmark of them runs here, on their stand-ins."""

import gpu_runtimes
import pytest

from edgekit.errors import BackendError
from support.setups import use_setup

pytestmark = [pytest.mark.twin, pytest.mark.usefixtures("empty_cache")]


@pytest.mark.parametrize("library", ["ort-cuda", "tensorrt"])
def test_it_times_only_what_matches_the_reference(library, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", use_setup(library, monkeypatch), "--shape=tiny", "--runs=1"])
    gpu_runtimes.main()
    assert "32-token step, ms" in capsys.readouterr().out

    def misplaced(*arguments, make=gpu_runtimes.make_reference):
        reference = make(*arguments)
        return reference | {"tokens": reference["tokens"][::-1]}

    monkeypatch.setattr(gpu_runtimes, "make_reference", misplaced)
    with pytest.raises(BackendError, match="does not reproduce the logits"):
        gpu_runtimes.main()
