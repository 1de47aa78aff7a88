"""Each input of the hashes, the exported models and a model's profiles. docs/caches.md lists the other caches."""

import errno
import hashlib
import shutil

import pytest

import edgekit
from edgekit.model_cache import cached_bundle_path
from edgekit.profiles import files
from edgekit.profiles.files import content_hash
from edgekit.profiles.profile import saved_profiles
from support.checkpoints import edit_json, edit_tensors
from support.sources import change_unseen, save_lora


@pytest.fixture
def reads(monkeypatch, empty_cache):
    """Every file counts as large. The list will hold those that are read."""
    paths, sha256 = [], files._sha256
    monkeypatch.setattr(files, "_LARGE", 0)
    monkeypatch.setattr(files, "_sha256", lambda path: paths.append(path) or sha256(path))
    return paths


def test_a_large_file_is_read_once_and_again_after_any_change(tmp_path, reads, empty_cache):
    def is_right():
        return content_hash(path) == hashlib.sha256(path.read_bytes()).hexdigest()

    (path := tmp_path / "weights").write_text("abcdef")
    assert is_right() and is_right() and len(reads) == 1
    change_unseen(path)
    assert is_right() and is_right() and len(reads) == 2
    change_unseen(other := shutil.copy2(path, tmp_path / "other"))
    other.replace(path)
    assert is_right() and len(reads) == 3
    for receipt in empty_cache.glob("verified/*"):
        receipt.write_text(receipt.read_text()[:-1])
    assert is_right() and content_hash(path, rehash=True) and len(reads) == 5


def test_a_second_load_reads_no_large_file_to_hash_it(checkpoint, reads):
    edgekit.load(checkpoint).close()
    assert checkpoint / "model.safetensors" in reads
    reads.clear()
    edgekit.load(checkpoint).close()
    assert not reads


def test_every_file_of_an_adapter_and_of_its_base_keys_the_export(checkpoint, tmp_path):
    save_lora(adapter := tmp_path / "adapter", checkpoint)
    (checkpoint / "chat_template.jinja").write_text("A template")
    (checkpoint / "generation_config.json").write_text("{    }")
    places = [cached_bundle_path(str(adapter))]
    for path in (*checkpoint.iterdir(), adapter / "adapter_model.safetensors"):
        change_unseen(path)
        places.append(cached_bundle_path(str(adapter)))
    (adapter / "adapter_config.json").write_text((adapter / "adapter_config.json").read_text().replace(": 4", ": 8"))
    places.append(cached_bundle_path(str(adapter)))
    assert len(set(places)) == len(places) == 9
    (checkpoint / "model.safetensors").touch()
    (adapter / "optimizer.bin").write_text("no part of the model")
    assert cached_bundle_path(str(adapter)) == places[-1]


def test_an_adapter_answers_from_its_base_as_that_now_is(checkpoint, tmp_path, empty_cache):
    def logits():
        with edgekit.load(tmp_path / "adapter") as model:
            return model.logits([1, 2])

    save_lora(tmp_path / "adapter", checkpoint)
    before = logits()
    edit_tensors(checkpoint, lambda tensors: tensors["model.norm.weight"].__imul__(2))
    assert logits() == pytest.approx(2 * before, abs=1e-4) and len(list(empty_cache.glob("bundles/*/*"))) == 1


def test_weights_and_each_option_key_a_profile_and_a_copy_shares_it(bundle, bundles, empty_cache):
    changes = [{}, {"model": bundles("llama3")}, {"backend": "ort-cpu"}, {"kv": "int8"}, {"context": 100}]
    for count, change in enumerate(changes, 1):
        edgekit.load(**{"model": bundles("llama")} | change).close()
        assert len(saved_profiles()) == count
    edgekit.load(bundle).close()
    assert len(saved_profiles()) == len(changes)


def test_a_private_file_that_export_never_reads_is_no_obstacle(checkpoint, monkeypatch):
    def refusing(path):
        if path.name == "trainer_state.json":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return content_hash(path)

    (checkpoint / "trainer_state.json").write_text("{}")
    monkeypatch.setattr("edgekit.model_cache.content_hash", refusing)
    before = cached_bundle_path(str(checkpoint))
    edit_json(checkpoint / "config.json", rms_norm_eps=0.1)
    assert cached_bundle_path(str(checkpoint)) != before
