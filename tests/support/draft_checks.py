"""Compares what a drafter guesses while decoding with a reference, a function from a text and guesses to logits."""

import numpy as np
import torch

import edgekit
from edgekit.runtimes.validation.reference_logits import log_softmax
from support.drafting import ScriptedDrafter, ask_always, record_guesses

PROMPT = "the quick brown fox"
_WRITERS = {
    "mlp": ("mlp.down_proj", "feed_forward.w2", "mixer.down_proj"),
    "experts": ("mlp", "block_sparse_moe", "post_feedforward_layernorm"),
    "attention": ("self_attn.o_proj", "self_attn.out_proj", "mixer.o_proj"),
}


def assert_matches(guesses, reference, tolerance, depths=3):
    assert {len(path) for _, path, _, _ in guesses} >= set(range(depths))
    for text, path, tokens, probs in guesses:
        expected = log_softmax(reference(text, path))
        np.testing.assert_allclose(np.log(probs), expected[tokens], atol=tolerance)
        assert expected[tokens[0]] >= expected.max() - tolerance


def assert_drafts_like(bundle, reference, monkeypatch, backend="cpu", prompt=PROMPT, tokens=14):
    """The bundle's drafter gives the reference's logits at depths 1 to 3, and the text is plain."""
    with edgekit.load(bundle, backend=backend) as model:
        plain = model.generate(prompt, raw=True, max_tokens=tokens, draft="none", remember=False)
        ask_always(model, 6, ScriptedDrafter(plain.token_ids, depth=2, error_rate=0.2, decoys=1))
        guesses = record_guesses(monkeypatch)
        assert model.generate(prompt, raw=True, max_tokens=tokens).token_ids == plain.token_ids
    by_depth = ([guess for guess in guesses if len(guess[1]) == depth] for depth in range(3))
    assert_matches([guess for each in by_depth for guess in each[:1] + each[-3:]], reference, 2e-3)


def skipping_reference(oracle, skips):
    """The text goes through the whole model, and only the root and the guesses through what is left of it."""

    @torch.no_grad()
    def logits(text, guesses):
        is_text, hooks = torch.arange(len(text + guesses))[:, None] < len(text) - 1, []
        for kind, index in map(str.split, skips):
            modules = dict(oracle.model.layers[int(index)].named_modules())
            last = next(modules[name] for name in reversed(_WRITERS[kind]) if name in modules)
            hooks.append(last.register_forward_hook(lambda _, x, y: y * is_text))
        result = oracle(torch.tensor([text + guesses]), use_cache=False).logits[0, -1].numpy()
        for hook in hooks:
            hook.remove()
        return result

    return logits
