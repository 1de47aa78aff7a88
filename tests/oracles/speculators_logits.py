"""Writes or loads a checkpoint with the speculators package, and saves the logits that the package computes from it.

It runs with that package's own dependencies: speculators_logits.py TARGET FOLDER TOKENS KIND...
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.models.dflash2 import DFlash2DraftModel, DFlash2SpeculatorConfig
from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.mtp import MTPDraftModel, MTPSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

KEPT = torch.arange(263) % 4 != 2
LAYER = {"vocab_size": 263, "hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
LAYER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": "eager"}
BLOCKS = {
    "dflash": (DFlashDraftModel, DFlashSpeculatorConfig, {}),
    "dflash2": (DFlash2DraftModel, DFlash2SpeculatorConfig, {"selector_rank": 32}),
    "dspark": (DSparkDraftModel, DSparkSpeculatorConfig, {"markov_rank": 32}),
    "dspark.1": (
        DSparkDraftModel,
        DSparkSpeculatorConfig,
        {"markov_rank": 32, "markov_head_type": "gated", "sample_from_anchor": False},
    ),
}
EAGLES = {
    "eagle3": (transformers.LlamaConfig, 1, {}),
    "eagle3.1": (
        transformers.Qwen3Config,
        2,
        {"norm_before_fc": True, "norm_output": True, "norm_before_residual": True},
    ),
}


def write(target_folder, folder, kind):
    if kind == "mtp":
        return write_mtp(target_folder, folder)
    verifier, method = VerifierConfig.from_pretrained(target_folder), kind.removesuffix(".1")
    proposals = {"proposal_methods": [GreedyTokenProposalConfig()], "default_proposal_method": "greedy"}
    shared = {"speculators_config": SpeculatorsConfig(algorithm=method, verifier=verifier, **proposals)}
    shared["draft_vocab_size"] = len(KEPT) if kind == "dflash2" else int(KEPT.sum())  # which cannot be trimmed
    if kind in BLOCKS:
        network, config, own = BLOCKS[kind]
        layer = transformers.Qwen3Config(num_hidden_layers=2, **LAYER)
        settings = {"block_size": 4, "mask_token_id": 9, "aux_hidden_state_layer_ids": [1, 4, 6]}
        model = network(config(transformer_layer_config=layer, **settings, **own, **shared))
    else:
        family, layers, settings = EAGLES[kind]
        settings = {"transformer_layer_config": family(num_hidden_layers=layers, **LAYER), **settings, **shared}
        model = Eagle3DraftModel(Eagle3SpeculatorConfig(eagle_aux_hidden_state_layer_ids=[1, 3, 7], **settings))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.3 if parameter.ndim == 1 else 0.1)
    ids = KEPT.nonzero()[:, 0]
    if kind != "dflash2":
        model.load_vocab_mappings(KEPT, ids - torch.arange(len(ids)))
    model.load_verifier_weights()
    model.save_pretrained(folder)
    return model


def write_mtp(target_folder, folder):
    """A Qwen3.5 layer. Its norms count from 1, so any mean will do."""
    proposals = {"proposal_methods": [GreedyTokenProposalConfig(speculative_tokens=1)]}
    verifier = VerifierConfig.from_pretrained(target_folder)
    shared = SpeculatorsConfig(algorithm="mtp", verifier=verifier, default_proposal_method="greedy", **proposals)
    layer = transformers.Qwen3_5TextConfig(num_hidden_layers=8, **LAYER | {"head_dim": 64})
    layer.rope_parameters["mrope_section"] = [3, 3, 2]
    model = MTPDraftModel(MTPSpeculatorConfig(transformer_layer_config=layer, speculators_config=shared))
    for parameter in model.parameters():
        parameter.data.normal_(0.0, 0.3 if parameter.ndim == 1 else 0.1)
    model.load_verifier_weights()
    model.save_pretrained(folder)
    return model


def load(target_folder, folder):
    config = Eagle3SpeculatorConfig.from_pretrained(folder)
    config.speculators_config.verifier.name_or_path = target_folder
    config.transformer_layer_config._attn_implementation = "eager"
    return Eagle3DraftModel.from_pretrained(folder, config=config, dtype=torch.float32)


def block_logits(model, features, tokens, last):
    """Every block's logits, and their rows' places in the text. DSpark gives its logits only to its loss."""
    everywhere, runs, seen, backbone = torch.ones_like(tokens), [], [], model._backbone_forward
    if not isinstance(model, DSparkDraftModel):
        rows, logits, _, _, places = backbone(
            features, tokens, everywhere, last, tokens * 0, max_anchors=tokens.shape[1]
        )
        if isinstance(model, DFlash2DraftModel):
            best = model.candidate_selector.select(logits, rows, model._predecessor_ids(tokens, places).reshape(1, -1))
            logits = torch.full_like(logits, -torch.inf).scatter(-1, *best)
        return logits, places
    model._backbone_forward = lambda *given, **named: runs.append(backbone(*given, **named)) or runs[0]
    sys.modules[DSparkDraftModel.__module__].compute_metrics = lambda x, *_, **__: (seen.append(x), None)
    model(features, tokens, everywhere, last, tokens * 0, max_anchors=tokens.shape[1])
    return seen[0], runs[0][-1]


@torch.no_grad()
def main(target_folder, folder, text, kind):
    """The logits are [depth, the root's position, draft vocabulary]. Deeper guesses follow the text."""
    torch.manual_seed(0)
    model = (load(target_folder, folder) if kind == "load" else write(target_folder, folder, kind)).eval()
    tokens = torch.tensor([json.loads(text)])
    target = transformers.AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    stream = target(tokens, output_hidden_states=True).hidden_states
    features, length = torch.cat([stream[layer] for layer in model.target_layer_ids], -1), tokens.shape[1]
    logits = np.full((3, length, model.lm_head.out_features), np.nan, np.float32)
    if kind in BLOCKS:
        found, places = block_logits(model, features, tokens, stream[-1])
        first = 0 if model.config.sample_from_anchor else 1
        for root, block in zip(places[::4].tolist(), found[0].unflatten(0, (-1, 4)), strict=True):
            if root:
                logits[:, root] = block[first : first + 3]
    elif kind == "mtp":
        logits[0, 1:-1] = model(tokens, features)[0][0][0]
    else:
        steps = []
        model.lm_head.register_forward_hook(lambda _, x, y: steps.append(y[0]))
        model(features[:, :-1], tokens[:, 1:], tokens[:, 1:] * 0, ttt_steps=3)
        logits[:, 1:] = torch.stack(steps)
    np.save(Path(folder) / "logits.npy", logits)


if __name__ == "__main__":
    target_folder, folder, text, *kinds = sys.argv[1:]
    for kind in kinds:
        main(target_folder, f"{folder}/{kind}", text, kind)
