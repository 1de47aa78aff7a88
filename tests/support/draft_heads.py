"""Random draft heads in their published layouts, each with its forward pass written out again from the description.

A forward pass takes the target's hidden states, the text up to the root, and the guesses after it. It gives the logits
for the next guess. Nothing is cached, and none of edgekit's code takes part.
"""

import json

import safetensors.torch
import torch
from torch.nn.functional import silu

from support.checkpoints import VOCABULARY

H, LAYERS = 128, 8
KEPT = torch.arange(VOCABULARY)[torch.arange(VOCABULARY) % 3 != 1]
LAYER = {"hidden_size": H, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 48}
LAYER |= {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 16}
TARGET_LAYER = {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TARGET_LAYER |= {"rms_norm_eps": 1e-6, "rope_theta": 1e6}


class Head:
    """Makes each tensor when a forward pass first asks for it."""

    def __init__(self, target):
        self.tensors, self.target = {}, target
        self.random = torch.Generator().manual_seed(1)

    def tensor(self, name, *shape, mean=0.0, spread=None):
        if name not in self.tensors:
            spread = spread or (0.3 if len(shape) == 1 else 1.2 / shape[1] ** 0.5)
            self.tensors[name] = mean + spread * torch.randn(shape, generator=self.random)
        return self.tensors[name]

    def linear(self, x, module, outputs, bias=False):
        y = x @ self.tensor(f"{module}.weight", outputs, x.shape[-1]).T
        return y + self.tensor(f"{module}.bias", outputs) if bias else y

    def norm(self, x, module, epsilon=1e-5):
        weight = self.tensor(f"{module}.weight", x.shape[-1], mean=1.0)
        return weight * x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()

    def embed(self, tokens, module=None):
        table = self.tensor(f"{module}.weight", VOCABULARY, H) if module else self.target.model.embed_tokens.weight
        return table[tokens]

    def finish_layer(self, residual, rows, module, shape, mask=None, head_norms=False, bias=False, convolves=False):
        """Attention over `rows`, for the last of them that `residual` covers, and then the MLP."""
        size, count = shape["head_dim"], len(residual)

        def around(x, name):
            if not convolves:
                return x, lambda y: y
            changes = self.linear(x, f"{module}.{name}.kernel_projection", 2 * 3 * H // 8).view(count, 2, 3, -1)
            kernels = self.tensor(f"{module}.{name}.base_kernel", 2, 3, H, spread=0.4) + changes.repeat_interleave(8, 3)

            def convolve(side, y):
                return torch.stack(
                    [sum(kernels[i, side, t] * y[i - t] for t in range(min(i + 1, 3))) for i in range(count)]
                )

            return convolve(0, x), lambda y: convolve(1, y)

        own, finish = around(rows[-count:], "attention_conv")
        rows = torch.cat([rows[:-count], own])

        def heads(kind, x, number):
            y = self.linear(x, f"{module}.self_attn.{kind}_proj", number * size, bias).view(len(x), number, size)
            if kind == "v":
                return y
            y = self.norm(y, f"{module}.self_attn.{kind}_norm") if head_norms else y
            speeds = shape.get("rope_theta", 1e4) ** -(torch.arange(0, size, 2) / size)
            angles = (torch.arange(len(rows))[-len(x) :, None] * speeds).repeat(1, 2)[:, None]
            return y * angles.cos() + torch.cat([-y[..., size // 2 :], y[..., : size // 2]], -1) * angles.sin()

        group = shape["num_attention_heads"] // shape["num_key_value_heads"]
        q = heads("q", rows[-count:], shape["num_attention_heads"])
        k, v = (heads(kind, rows, shape["num_key_value_heads"]).repeat_interleave(group, 1) for kind in "kv")
        mask = torch.ones(len(rows), len(rows)).tril().bool()[-count:] if mask is None else mask
        weights = (torch.einsum("qhd,khd->hqk", q, k) / size**0.5).masked_fill(~mask, -torch.inf).softmax(-1)
        mixed = torch.einsum("hqk,khd->qhd", weights, v).flatten(1)
        x = residual + finish(self.linear(mixed, f"{module}.self_attn.o_proj", H))
        normed, finish = around(self.norm(x, f"{module}.post_attention_layernorm", shape["rms_norm_eps"]), "mlp_conv")
        gate, up = (
            self.linear(normed, f"{module}.mlp.{kind}_proj", shape["intermediate_size"]) for kind in ("gate", "up")
        )
        return x + finish(self.linear(silu(gate) * up, f"{module}.mlp.down_proj", H))

    def trimmed_logits(self, x):
        self.tensors["d2t"] = KEPT - torch.arange(len(KEPT))
        self.tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), KEPT)
        return torch.full((VOCABULARY,), -torch.inf).index_put((KEPT,), self.linear(x, "lm_head", len(KEPT)))


def eagle(head, stream, text, guesses):
    states, tokens = stream[-1], text[1:] + guesses
    while True:
        u = head.linear(torch.cat([head.embed(tokens[: len(states)]), states], 1), "fc", H, bias=True)
        last = head.finish_layer(u, u, "layers.0", LAYER, bias=True)[-1:]
        if len(states) == len(tokens):
            return head.target.lm_head(last[0])
        states = torch.cat([states, last])


def eagle3(
    taps,
    layer="midlayer",
    table=None,
    fc_norm=False,
    before_fc=False,
    before_residual=False,
    feeds_norm=False,
    bias=False,
):
    def forward(head, stream, text, guesses):
        parts = [head.norm(stream[tap], f"fc_norm.{i}") if fc_norm else stream[tap] for i, tap in enumerate(taps)]
        joined, tokens = torch.cat(parts, 1), text[1:] + guesses
        states = head.linear(head.norm(joined, "input_norm") if before_fc else joined, "fc", H)
        while True:
            normed = head.norm(states, f"{layer}.hidden_norm")
            rows = torch.cat(
                [head.norm(head.embed(tokens[: len(states)], table), f"{layer}.input_layernorm"), normed], 1
            )
            last = head.finish_layer(normed if before_residual else states, rows, layer, LAYER, bias=bias)[-1:]
            if len(states) == len(tokens):
                return head.trimmed_logits(head.norm(last[0], "norm"))
            states = torch.cat([states, head.norm(last, "norm") if feeds_norm else last])

    return forward


def medusa(blocks, own_heads):
    def forward(head, stream, text, guesses):
        u, k = stream[-1][-1], len(guesses)
        for j in range(blocks):
            u = u + silu(head.linear(u, f"{k}.{j}.linear", H, bias=True))
        return head.linear(u, f"{k}.{blocks}", VOCABULARY) if own_heads else head.target.lm_head(u)

    return forward


def hydra(prefix, grounded, tap=-1):
    def forward(head, stream, text, guesses):
        states, k = stream[tap], len(guesses)
        if prefix:
            head.tensor("prefix_embeding_layer.embed_tokens.weight", VOCABULARY, H)
            normed = head.norm(states, "prefix_embeding_layer.layers.0.input_layernorm", 1e-6)
            states = head.finish_layer(states, normed, "prefix_embeding_layer.layers.0", TARGET_LAYER)
            states = head.norm(states, "prefix_embeding_layer.norm", 1e-6)
        head.tensors["input_embed_fn.weight"] = head.target.model.embed_tokens.weight.clone()
        u = torch.cat([states[-1], *head.embed([text[-1], *guesses])]) if grounded else states[-1]
        for j in range(2):
            block = f"hydra_mlp.{k}.{2 * j + 1 if prefix else j}"
            residual = head.linear(u, f"{block}.res_connection", H, bias=True) if grounded and j == 0 else u
            u = residual + silu(head.linear(u, f"{block}.linear", H, bias=True))
        return head.linear(u, f"hydra_lm_head.{k}.1" if prefix else f"hydra_lm_head.{k}", VOCABULARY, bias=True)

    return forward


def speculators_mtp(head, stream, text, guesses):
    """With a Qwen3 layer, which has no gate, and whose norms count from 0."""
    states, tokens, layer = stream[-1], text[1:] + guesses, "mtp_layers.0"
    while True:
        token = head.norm(head.embed(tokens[: len(states)]), f"{layer}.token_layernorm")
        u = head.linear(torch.cat([token, head.norm(states, f"{layer}.hidden_layernorm")], 1), f"{layer}.input_proj", H)
        last = head.finish_layer(u, head.norm(u, f"{layer}.input_layernorm"), layer, LAYER, head_norms=True)
        last = head.norm(last[-1:], f"{layer}.final_layernorm")
        if len(states) == len(tokens):
            return head.target.lm_head(last[0])
        states = torch.cat([states, last])


def block_states(head, stream, text, convolves=False):
    context = head.norm(head.linear(torch.cat([stream[2], stream[6]], 1), "fc", H), "hidden_norm")
    u = head.embed([text[-1], 7, 7, 7, 7])
    distance = torch.arange(len(context), len(context) + 5)[:, None] - torch.arange(len(context) + 5)
    for index, mask in enumerate([(distance >= 0) & (distance < 12), distance > -9]):
        rows = torch.cat([context, head.norm(u, f"layers.{index}.input_layernorm")])
        u = head.finish_layer(u, rows, f"layers.{index}", LAYER, mask=mask, head_norms=True, convolves=convolves)
    return head.norm(u, "norm")


def dflash(head, stream, text, guesses):
    return head.target.lm_head(block_states(head, stream, text)[1 + len(guesses)])


def dspark(head, stream, text, guesses):
    state = block_states(head, stream, text)[len(guesses)]
    token = head.tensor("markov_head.markov_w1.weight", VOCABULARY, 32, spread=1)[[*text, *guesses][-1]]
    gate = head.linear(torch.cat([state, token]), "markov_head.gate_proj", 32, bias=True).sigmoid()
    return head.target.lm_head(state) + head.linear(gate * token, "markov_head.markov_w2", VOCABULARY)


def dflash2(head, stream, text, guesses):
    state = block_states(head, stream, text, convolves=True)[1 + len(guesses)]
    unary = 4 * torch.tanh(head.target.lm_head(state) * 2 / 4)
    before = head.tensor("candidate_selector.predecessor_codebook", VOCABULARY, 32, spread=0.4)[[*text, *guesses][-1]]
    context = before * head.linear(state, "candidate_selector.hidden_projection", 32)
    scores = unary + head.tensor("candidate_selector.successor_codebook", VOCABULARY, 32) @ context
    return scores.masked_fill(unary < unary.topk(40).values[-1], -torch.inf)


_TRIMMED = {"draft_vocab_size": len(KEPT)}
_SPECFORGE = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]},
}
_SPECULATORS = {
    "speculators_model_type": "eagle3",
    "transformer_layer_config": LAYER,
    "eagle_aux_hidden_state_layer_ids": [1, 7],
}
_SPECULATORS |= {"norm_before_fc": True, "norm_before_residual": True, "norm_output": True}
_DFLASH = {"architectures": ["DFlashDraftModel"], "block_size": 5, "num_hidden_layers": 2, "sliding_window": 12}
_DFLASH |= {
    "layer_types": ["sliding_attention", "full_attention"],
    "dflash_config": {"mask_token_id": 7, "target_layer_ids": [1, 5]},
}
_DSPARK = {"speculators_model_type": "dspark", "transformer_layer_config": LAYER | _DFLASH}
_DSPARK |= {"block_size": 5, "mask_token_id": 7, "aux_hidden_state_layer_ids": [2, 6]}
_DEEPSPEC = LAYER | _DFLASH | {"dflash_config": None, **_DFLASH["dflash_config"]}
_DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_top_k": 40}
_DFLASH2 |= {"output_multiplier": 2, "final_logit_softcapping": 4}
HEADS = {
    "eagle": (eagle, "pytorch_model.bin", LAYER | {"architectures": ["LlamaForCausalLM"], "qkv_bias": True}),
    "eagle3-safeailab": (eagle3([2, 4, 5], table="embed_tokens"), "pytorch_model.bin", LAYER | _TRIMMED),
    "eagle3-specforge": (
        eagle3([1, 3, 7], fc_norm=True),
        "model.safetensors",
        LAYER | _TRIMMED | _SPECFORGE | {"fc_norm": True},
    ),
    "eagle3-speculators": (
        eagle3([1, 7], "layers.0", None, False, True, True, True),
        "model.safetensors",
        _TRIMMED | _SPECULATORS,
    ),
    "eagle3-angelslim": (  # its label and its tensors disagree, both ways
        eagle3([1, 4, 6], bias=True),
        "model.safetensors",
        LAYER | _TRIMMED | {"model_type": "qwen3", "aux_hidden_states_layer_ids": [0, 3, 5]},
    ),
    "mtp-speculators": (
        speculators_mtp,
        "model.safetensors",
        {"speculators_model_type": "mtp", "transformer_layer_config": LAYER | {"num_hidden_layers": LAYERS}},
    ),
    "medusa": (medusa(2, own_heads=True), "medusa_lm_head.pt", {"medusa_num_heads": 2}),
    "medusa-2": (medusa(1, own_heads=False), "medusa_lm_head.safetensors", {"medusa_num_heads": 3, "version": "2"}),
    "hydra": (hydra(prefix=False, grounded=True), "hydra_lm_head.pt", {"grounded_heads": True}),
    "hydra-ungrounded": (hydra(prefix=False, grounded=False, tap=6), "hydra_lm_head.pt", {"hidden_state_offset": 2}),
    "hydra++": (
        hydra(prefix=True, grounded=True),
        "hydra_lm_head.pt",
        {"hydra_head_arch": "prefix-mlp", "grounded_heads": True},
    ),
    "dflash": (dflash, "model.safetensors", LAYER | _DFLASH),
    "dspark": (dspark, "model.safetensors", _DSPARK),
    "dspark-deepspec": (dspark, "model.safetensors", _DEEPSPEC),
    "dflash2": (dflash2, "model.safetensors", LAYER | _DFLASH | {"dflash_config": _DFLASH["dflash_config"] | _DFLASH2}),
}
"""The forward pass, the file and the config."""


@torch.no_grad()
def save_head(folder, kind, target):
    """Gives the function from a text and guesses to the next guess's logits."""
    forward, file, config = HEADS[kind]
    head = Head(target)

    @torch.no_grad()
    def logits(text, guesses):
        stream = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        return forward(head, [states[0] for states in stream], text, guesses).numpy()

    for depth in range(3):
        logits([1, 2, 3], [4] * depth)
    folder.mkdir(exist_ok=True)
    (safetensors.torch.save_file if file.endswith(".safetensors") else torch.save)(head.tensors, folder / file)
    (folder / "config.json").write_text(json.dumps(config))
    return logits
