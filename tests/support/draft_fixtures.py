"""A target deep enough for the default taps, drafters for it, and bundles that hold them."""

import functools

import pytest
import torch
import transformers

import edgekit
from support.checkpoints import save_checkpoint
from support.draft_heads import HEADS, LAYERS, save_head
from support.native_drafters import save_assistant, save_mtp

OWN_TARGETS = {"mtp": "qwen3.5", "assistant": "gemma4"}
"""The drafters that need a family of their own as the target."""
KINDS = [*HEADS, *OWN_TARGETS, "draft-model", "swift"]


@pytest.fixture(scope="session")
def deep_checkpoint(tmp_path_factory):
    return save_checkpoint(
        tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=LAYERS, tie_word_embeddings=False
    )


@pytest.fixture(scope="session")
def deep_oracle(deep_checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(deep_checkpoint, dtype=torch.float32)


@pytest.fixture(scope="session")
def deep_bundles(deep_checkpoint, tmp_path_factory):
    """By precision, without drafters."""
    return functools.cache(
        lambda quant: edgekit.export(deep_checkpoint, tmp_path_factory.mktemp("deep"), quant=quant, warm_seconds=0)
    )


@pytest.fixture(scope="session")
def heads(deep_oracle, checkpoints, tmp_path_factory):
    """By kind: what to pass as `draft`, and the reference for its logits."""

    @functools.cache
    def make(kind):
        if kind == "swift":
            return "swift", None
        if kind == "draft-model":
            model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints("qwen3"), dtype=torch.float32)
            return checkpoints(
                "qwen3"
            ), lambda text, guesses: model(torch.tensor([text + guesses])).logits[0, -1].detach().numpy()
        folder = tmp_path_factory.mktemp("head")
        if kind in OWN_TARGETS:
            return folder, (save_mtp if kind == "mtp" else save_assistant)(folder, checkpoints(OWN_TARGETS[kind]))
        return folder, save_head(folder, kind, deep_oracle)

    return make


@pytest.fixture(scope="session")
def drafted(deep_bundles, bundles, heads, tmp_path_factory):
    @functools.cache
    def export(kind, quant="fp32"):
        base = bundles(OWN_TARGETS[kind], quant, warm_seconds=0) if kind in OWN_TARGETS else deep_bundles(quant)
        return edgekit.export(base, tmp_path_factory.mktemp("drafted"), draft=heads(kind)[0], warm_seconds=0)

    return export
