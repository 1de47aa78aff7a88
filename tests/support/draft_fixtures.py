"""A target deep enough for the default taps, drafters for it, and bundles that hold them."""

import functools

import pytest
import torch
import transformers

import edgekit
from support.checkpoints import save_checkpoint
from support.draft_heads import HEADS, LAYERS, save_head

KINDS = [*HEADS, "draft-model", "swift"]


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
        return folder, save_head(folder, kind, deep_oracle)

    return make


@pytest.fixture(scope="session")
def drafted(deep_bundles, heads, tmp_path_factory):
    @functools.cache
    def export(kind, quant="fp32"):
        return edgekit.export(
            deep_bundles(quant), tmp_path_factory.mktemp("drafted"), draft=heads(kind)[0], warm_seconds=0
        )

    return export
