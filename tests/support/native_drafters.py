"""Random drafters of the kinds that ship with a family, and their logits from transformers' modules alone.

Each `save_` function gives the function from a text and guesses to the next guess's logits.
"""

import json
import shutil

import safetensors.torch
import torch
import transformers
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen_moe

from support.checkpoints import distribution, edit_tensors, load_oracle


def disturb(module, model_type):
    torch.manual_seed(1)
    scalars = [(name, buffer) for name, buffer in module.named_buffers() if name.endswith("layer_scalar")]
    for name, tensor in [*module.named_parameters(), *scalars]:
        tensor.data.normal_(*distribution(model_type, name, tensor.ndim))
    return module.eval()


def causal_mask(rows):
    return torch.full((rows, rows), -torch.inf).triu(1)[None, None]


class QwenMtp(torch.nn.Module):
    """As vLLM runs it: the embedding first, a layer of full attention, and the final norm's output fed back."""

    def __init__(self, config):
        super().__init__()
        hidden = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            qwen.Qwen3_5RMSNorm(hidden, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        layer = qwen_moe.Qwen3_5MoeDecoderLayer if "moe" in config.model_type else qwen.Qwen3_5DecoderLayer
        self.layers = torch.nn.ModuleList([layer(config, config.layer_types.index("full_attention"))])
        self.rotary = qwen.Qwen3_5TextRotaryEmbedding(config)

    def forward(self, embedded, states):
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)], -1))
        angles = self.rotary(x, torch.arange(x.shape[1]).expand(3, 1, -1))
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=causal_mask(x.shape[1])))


class NemotronMtp(torch.nn.Module):
    """Attention, then an MLP or experts. As in vLLM, the first holds the projection, and the last the final norm."""

    def __init__(self, config):
        super().__init__()
        hidden, kinds = config.hidden_size, config.layers_block_type
        self.layers = torch.nn.ModuleList(
            nemotron.NemotronHBlock(config, kinds.index(kind))
            for kind in ("full_attention", "moe" if "moe" in kinds else "mlp")
        )
        first, last = self.layers
        first.enorm, first.hnorm, last.final_layernorm = (
            nemotron.NemotronHRMSNorm(hidden, config.layer_norm_epsilon) for _ in range(3)
        )
        first.eh_proj = torch.nn.Linear(2 * hidden, hidden, bias=False)

    def forward(self, embedded, states):
        first, last = self.layers
        x = first.eh_proj(torch.cat([first.enorm(embedded), first.hnorm(states)], -1))
        return last.final_layernorm(last(first(x, attention_mask=causal_mask(x.shape[1]))))


def mtp_logits(target, layer):
    @torch.no_grad()
    def logits(text, guesses):
        states = target.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
        embedded = target.get_input_embeddings()(torch.tensor([text[1:] + guesses]))
        while (last := layer(embedded[:, : states.shape[1]], states)).shape != embedded.shape:
            states = torch.cat([states, last[:, -1:]], 1)
        return target.lm_head(last[0, -1]).numpy()

    return logits


def random_mtp_layer(config):
    return disturb((NemotronMtp if config.model_type == "nemotron_h" else QwenMtp)(config), config.model_type)


def random_mtp(checkpoint):
    """Gives the tensors too."""
    target = load_oracle(checkpoint)
    layer = random_mtp_layer(target.config)
    return {f"mtp.{name}": tensor for name, tensor in layer.state_dict().items()}, mtp_logits(target, layer)


def save_mtp(folder, checkpoint):
    """The layer's tensors alone, with the target's config."""
    tensors, logits = random_mtp(checkpoint)
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    shutil.copy(checkpoint / "config.json", folder)
    return logits


def add_mtp(folder, checkpoint):
    """Adds a layer for `checkpoint` to the model in `folder`."""
    added, logits = random_mtp(checkpoint)
    edit_tensors(folder, lambda tensors: tensors.update({name: tensor.numpy() for name, tensor in added.items()}))
    return logits


def save_assistant(folder, checkpoint, **settings):
    target = load_oracle(checkpoint)
    kind, text = target.config.model_type, json.loads((checkpoint / "config.json").read_text())
    text |= {"hidden_size": 64, "intermediate_size": 128, "num_kv_shared_layers": 4, "use_double_wide_mlp": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    sizes = {"text_config": text, "backbone_hidden_size": target.config.hidden_size}
    config = transformers.AutoConfig.for_model(kind.replace("text", "assistant"), **sizes, **settings)
    assistant = disturb(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), kind)
    assistant.save_pretrained(folder)

    @torch.no_grad()
    def logits(text, guesses):
        seen = target.model(torch.tensor([text[:-1]]), use_cache=False, return_shared_kv_states=True)
        state, position = seen.last_hidden_state[:, -1:], torch.tensor([[len(text) - 1]])
        for token in (text[-1], *guesses):
            joined = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            result = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=seen.shared_kv_states)
            state = result.last_hidden_state
        return result.logits[0, 0].numpy()

    return logits
