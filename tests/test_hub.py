"""The real Hub client against a stand-in on loopback."""

import functools
import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants
from huggingface_hub.hf_api import api

import edgekit
from edgekit.api import find_bundle
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.hub import Source
from edgekit.model_cache import cached_bundle_path
from edgekit.planning.planned_model import PlannedModel
from edgekit.profiles.cache import fingerprint
from edgekit.runtimes.bundle import Bundle
from support.gguf_files import llama_in_blocks
from support.sources import save_lora

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


@pytest.fixture
def hub(checkpoints, tmp_path, monkeypatch, empty_cache):
    """It has me/open, me/gated and me/private. Each has Llama on main, and Qwen2 on v2.

    me/gguf has the files of the folder that this gives.
    """
    checkpoint_folders = {COMMITS["main"]: checkpoints("llama"), COMMITS["v2"]: checkpoints("qwen2")}
    (gguf_folder := tmp_path / "served").mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            route = r"(/api/models)?/me/(\w+)(?:/(?:revision|resolve)/(\w+))?(?:/([\w./-]+))?"
            is_api, name, revision, file = re.match(route, self.path).groups()
            commit, has_token = COMMITS.get(revision or "main", revision), "hf_right" in str(self.headers)
            folders = dict.fromkeys(checkpoint_folders, gguf_folder) if name == "gguf" else checkpoint_folders
            if not has_token and (name == "private" or (name == "gated" and not is_api)):
                self.reply(401, b"{}", {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"})
            elif commit not in folders:
                self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
            elif is_api:
                files = [{"rfilename": str(path.relative_to(folders[commit]))} for path in folders[commit].rglob("*.*")]
                self.reply(200, json.dumps({"id": f"me/{name}", "sha": commit, "siblings": files}).encode(), {})
            elif not (folders[commit] / file).exists():
                self.reply(404, b"{}", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
            elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.reply(206, (folders[commit] / file).read_bytes()[int(wanted[1]) : int(wanted[2]) + 1], {})
            else:
                body = (folders[commit] / file).read_bytes()
                self.reply(200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()})

        do_HEAD = do_GET

        def reply(self, status, body, headers):
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "hub")}
        for name, value in (
            settings | {"HF_TOKEN_PATH": str(tmp_path / "token"), "HF_ASSETS_CACHE": str(tmp_path / "assets")}
        ).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(api, "endpoint", address)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield gguf_folder
        server.shutdown()


def origin(model, folder, **options):
    source = Bundle(edgekit.export(model, folder, warm_seconds=0, **options)).manifest.source
    return source["architecture"], source["revision"]


def test_revisions_online_and_then_offline(hub, tmp_path, monkeypatch):
    for place in ("online", "offline"):
        assert origin("me/open", tmp_path / place / "1") == ("llama", COMMITS["main"])
        assert origin("me/open", tmp_path / place / "2", revision="v2") == ("qwen2", COMMITS["v2"])
        assert origin(f"me/open@{COMMITS['v2']}", tmp_path / place / "3") == ("qwen2", COMMITS["v2"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(edgekit.CheckpointError, match="offline"):
        edgekit.export("me/gated", tmp_path / "out")
    with edgekit.load("me/open") as first, edgekit.load("me/open", revision="v2") as second:
        assert (first.logits([1]) != second.logits([1])).any()


def test_offline_a_branch_means_the_commit_that_was_last_exported(hub, checkpoints, tmp_path, monkeypatch):
    def offline_origin(name):
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return origin("me/open", tmp_path / name)

    first = origin("me/open", tmp_path / "1")
    monkeypatch.setitem(COMMITS, "main", COMMITS["v2"])
    assert PlannedModel("me/open").model.facts["rope"]["rope_theta"] == 1e4  # Qwen2's
    save_lora(tmp_path / "adapter", "me/open")
    edgekit.export(checkpoints("llama"), tmp_path / "tuned", adapter=tmp_path / "adapter", warm_seconds=0)
    assert not list((tmp_path / "hub").glob(f"*/snapshots/{COMMITS['v2']}/*.safetensors"))
    Checkpoint(Source("me/open"))  # as when an export stops before the tokenizer has come
    assert offline_origin("2") == first
    assert origin("me/open", tmp_path / "3") == offline_origin("4") == ("qwen2", COMMITS["v2"])


def test_refusals_name_the_remedy_and_a_token_opens_the_way(hub, tmp_path, monkeypatch):
    for name, message in {"gated": "Accept its terms", "private": "If it is private", "open@v9": "no revision"}.items():
        with pytest.raises(edgekit.CheckpointError, match=message):
            edgekit.export(f"me/{name}", tmp_path / "out")
    with pytest.raises(edgekit.InputError, match="revision applies"):
        edgekit.export(tmp_path, tmp_path / "out", revision="main")
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    for name in ("gated", "private"):
        assert origin(f"me/{name}", tmp_path / name)[0] == "llama"


def test_offline_a_file_that_was_never_downloaded_is_not_one_that_the_model_lacks(hub, tmp_path, monkeypatch):
    for name in ("model.safetensors", "tokenizer.json"):  # as for a draft
        Source("me/open").require(name)
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download("me/open", "asked_for.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(edgekit.CheckpointError, match=r"tokenizer_config\.json of me/open was never downloaded"):
        edgekit.export("me/open", tmp_path / "out")
    assert Source("me/open").find("chat_template.jinja") is None

    shutil.rmtree(tmp_path / "assets")  # as if another tool had downloaded it
    assert Source("me/open").find("asked_for.json") is None and Source("me/open").find("tokenizer.json")
    with pytest.raises(edgekit.CheckpointError, match=r"chat_template\.jinja of me/open was never.*name the folder"):
        Source("me/open").find("chat_template.jinja")


def test_a_bundle_finds_its_source_and_an_adapter_its_base_at_the_recorded_commit(hub, tmp_path, monkeypatch):
    save_lora(tmp_path / "adapter", "me/open")
    plain, tuned = (
        Bundle(edgekit.export(model, tmp_path / name, warm_seconds=0))
        for name, model in {"plain": "me/open", "tuned": tmp_path / "adapter"}.items()
    )
    monkeypatch.setitem(COMMITS, "main", COMMITS["v2"])
    assert Original.of([plain], None) and Original.of([tuned], str(tmp_path / "adapter"))
    with pytest.raises(edgekit.InputError, match="is not the model that"):
        Original.of([plain], "me/open")


def test_an_earlier_edgekit_s_export_is_made_again_from_its_commit(hub, monkeypatch, caplog):
    earlier = edgekit.export("me/open", cached_bundle_path("me/open").with_name(fingerprint([])), warm_seconds=0)
    monkeypatch.setitem(COMMITS, "main", COMMITS["v2"])
    with monkeypatch.context() as patch:
        patch.setattr(Source, "_look_up", lambda source: source._use_earlier_download(OSError("No network")))
        patch.setattr(Source, "_cached", lambda *_: None)
        assert find_bundle("me/open") == earlier and "earlier edgekit's export" in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr("os.access", lambda path, mode, **_: path != earlier.parent)  # root may write anywhere
        assert find_bundle("me/open") == earlier and f"{earlier.parent} is read-only" in caplog.text
    monkeypatch.setattr("edgekit.api.export", functools.partial(edgekit.export, warm_seconds=0))
    assert Bundle(find_bundle("me/open")).manifest.source["revision"] == "a" * 40
    assert not earlier.exists()


def test_a_tag_downloads_only_its_files_and_a_plan_none(hub, tmp_path, monkeypatch):
    def downloaded():
        return sorted(path.name for path in (tmp_path / "hub").glob("*/snapshots/**/*.gguf"))

    (hub / "Q6_K").mkdir()
    llama_in_blocks(Type.Q4_K).write(hub / "m-Q4_K_M.gguf")
    llama_in_blocks(Type.Q6_K).write(hub / "Q6_K" / "m-Q6_K.gguf", split_max_tensors=12)
    llama_in_blocks(Type.Q8_0).changed({"llama.expert_count": 8}).write(hub / "m-Q8_0.gguf")
    refusals = {"gguf": "several GGUF models.*Q6_K, Q4_K_M, Q8_0", "gguf:Q5_K": "no GGUF model for Q5_K.*Q4_K_M"}
    for name, message in (refusals | {"gguf:Q8_0": "mixture-of-experts", "open:Q8_0": "has no GGUF files"}).items():
        with pytest.raises(edgekit.CheckpointError, match=message):
            edgekit.export(f"me/{name}", tmp_path / "out")
    assert PlannedModel("me/gguf:Q6_K").model.weights["lm_head.weight"].format.bits == 6 and not downloaded()

    assert origin("me/gguf:q6_k", tmp_path / "online") == ("llama", COMMITS["main"])
    assert downloaded() == ["m-Q6_K-00001-of-00002.gguf", "m-Q6_K-00002-of-00002.gguf"]
    assert Original.of([Bundle(tmp_path / "online")], None).source.name == "me/gguf:q6_k"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert origin("me/gguf:q6_k", tmp_path / "offline") == ("llama", COMMITS["main"])
    with pytest.raises(edgekit.CheckpointError, match=r"m-Q4_K_M.gguf of me/gguf:Q4_K_M was never downloaded"):
        edgekit.export("me/gguf:Q4_K_M", tmp_path / "out")
