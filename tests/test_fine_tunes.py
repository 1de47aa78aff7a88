"""LoRA adapters, with PEFT running them unmerged as the oracle, and checkpoints in .bin files."""

import shutil

import peft
import pytest
import safetensors.torch
import torch

import edgekit
from edgekit.exporters.source_model import Original
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import (
    VOCABULARY,
    byte_tokenizer,
    edit_json,
    load_oracle,
    random_tokens,
    reference_logits,
    relative_error,
)

TOKENS = random_tokens(40)
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*down_proj": 3}}
TABLES = ["embed_tokens", "lm_head"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(base, folder, vocabulary=None, **settings):
    """Gives its logits for TOKENS and its last token."""
    model = load_oracle(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()(torch.tensor([[*TOKENS, (vocabulary or VOCABULARY) - 1]])).logits[0].detach().numpy()


def exported_logits(model, folder, last=VOCABULARY - 1, **options):
    with edgekit.load(edgekit.export(model, folder, quant="fp32", warm_seconds=0, **options)) as loaded:
        return loaded.logits([*TOKENS, last])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {"use_rslora": True, "bias": "all", **PATTERNS}),
        ("qwen2", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
        ("phi4", {"use_dora": True}),
        ("gemma3", {"modules_to_save": ["input_layernorm"]}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"]}),  # tied, as are the next two
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head"]}),
    ],
    ids=str,
)
def test_an_adapter_is_merged(checkpoints, tmp_path, family, settings):
    expected = save_adapter(checkpoints(family), tmp_path / "adapter", **settings)
    assert relative_error(exported_logits(tmp_path / "adapter", tmp_path / "out"), expected) < 1e-4
    assert relative_error(reference_logits(checkpoints(family), TOKENS), expected[:-1]) > 0.02


@pytest.mark.parametrize(
    ("family", "saved"), [("llama", None), ("llama3", TABLES), ("gemma4", [*TABLES, "embed_tokens_per_layer"])]
)
def test_added_tokens_and_a_resized_embedding(checkpoints, tmp_path, family, saved):
    expected = save_adapter(checkpoints(family), adapter := tmp_path / "adapter", 300, modules_to_save=saved)
    (tokenizer := byte_tokenizer()).add_tokens([f"<new{number}>" for number in range(42)])
    tokenizer.save(str(adapter / "tokenizer.json"))
    assert relative_error(exported_logits(adapter, tmp_path / "out", 299), expected) < 1e-4
    with edgekit.load(tmp_path / "out") as model:
        assert model.generate("<new41>", raw=True, max_tokens=1).stats.prompt_tokens == 1


def test_a_resized_adapter_needs_gemma_s_per_layer_table_too(checkpoints, tmp_path):
    save_adapter(checkpoints("gemma4"), tmp_path / "adapter", 300, modules_to_save=TABLES)
    with pytest.raises(edgekit.CheckpointError, match="must also save embed_tokens_per_layer"):
        edgekit.export(tmp_path / "adapter", tmp_path / "out")


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
@pytest.mark.parametrize("vocabulary", [VOCABULARY, 300])
def test_a_tied_table_that_peft_stores_once_serves_both_ends(checkpoints, tmp_path, module, vocabulary):
    model = load_oracle(checkpoints("llama"))
    model.resize_token_embeddings(vocabulary, mean_resizing=False).weight.data[-9:] *= -3  # as for reserved tokens
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[module], init_lora_weights=False, r=1))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    expected = model.eval()(torch.tensor([[*TOKENS, vocabulary - 1]])).logits[0].detach().numpy()
    assert relative_error(exported_logits(tmp_path / "adapter", tmp_path / "out", vocabulary - 1), expected) < 1e-4


@pytest.mark.parametrize("is_merged", [False, True])
def test_an_adapter_is_added_once_to_the_weights_beside_it(checkpoints, tmp_path, is_merged):
    expected = save_adapter(checkpoints("llama"), folder := shutil.copytree(checkpoints("llama"), tmp_path / "both"))
    if is_merged:
        base = load_oracle(checkpoints("llama")).bfloat16()
        peft.PeftModel.from_pretrained(base, folder).merge_and_unload().save_pretrained(folder)
        alone = shutil.copytree(folder, tmp_path / "alone", ignore=shutil.ignore_patterns("adapter_*"))
        expected = reference_logits(alone, [*TOKENS, VOCABULARY - 1])
    for name, adapter in {"found": None, "named": folder}.items():
        assert relative_error(exported_logits(folder, tmp_path / name, adapter=adapter), expected) < 1e-4
    for base in ("/gone", str(folder)):
        edit_json(folder / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(edgekit.CheckpointError, match="holds both weights and an adapter"):
            edgekit.export(folder, tmp_path / "other")
    if is_merged:  # each of the message's remedies
        (folder / "adapter_config.json").unlink()
    assert (
        relative_error(exported_logits(folder, tmp_path / "out", adapter=None if is_merged else folder), expected)
        < 1e-4
    )


@pytest.mark.parametrize(("share", "is_added"), [(1, False), (0.8, True)])
@pytest.mark.parametrize("module", ["lm_head", "q_proj"])
def test_a_named_adapter_is_left_out_only_where_it_is_merged(checkpoints, tmp_path, module, share, is_added):
    """A full fine-tune may have moved much as the adapter does."""
    settings = peft.LoraConfig(target_modules=[module], init_lora_weights=False)
    tuned = peft.get_peft_model(load_oracle(checkpoints("mistral")), settings)
    tuned.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    for name, parameter in tuned.named_parameters():
        parameter.data *= share if "lora_B" in name else 1
    tuned.merge_and_unload().save_pretrained(folder := shutil.copytree(checkpoints("mistral"), tmp_path / "in"))
    oracle = peft.PeftModel.from_pretrained(load_oracle(folder), adapter) if is_added else load_oracle(folder)
    expected = oracle(torch.tensor([[*TOKENS, VOCABULARY - 1]])).logits[0].detach().numpy()
    assert relative_error(exported_logits(folder, tmp_path / "out", adapter=adapter), expected) < 1e-4


def test_a_base_that_has_moved_is_named_beside_the_adapter(checkpoints, tmp_path):
    expected = save_adapter(checkpoints("llama"), adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone")
    with pytest.raises(edgekit.CheckpointError, match=r"(?s)/gone.*--adapter"):
        edgekit.export(adapter, tmp_path / "out")
    assert relative_error(exported_logits(checkpoints("llama"), tmp_path / "out", adapter=adapter), expected) < 1e-4
    with pytest.raises(edgekit.InputError, match="has the adapter of a folder"):  # or it would be trained away
        Original.of([Bundle(tmp_path / "out")], str(checkpoints("llama")))
    with pytest.raises(edgekit.CheckpointError, match=r"lora_B.weight has shape"):
        edgekit.export(checkpoints("qwen3"), tmp_path / "other", adapter=adapter)
    for change, message in [({"init_lora_weights": "pissa"}, "init_lora_weights"), ({"peft_type": "IA3"}, "IA3")]:
        edit_json(adapter / "adapter_config.json", **change)
        with pytest.raises(edgekit.CheckpointError, match=message):
            edgekit.export(checkpoints("llama"), tmp_path / "other", adapter=adapter)


def test_an_adapter_s_template_and_end_token_count_without_its_tokenizer(checkpoints, tmp_path):
    save_adapter(checkpoints("llama"), adapter := tmp_path / "adapter")
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "tuned", "eos_token": "</s>"}')
    bundle = Bundle(edgekit.export(adapter, tmp_path / "out", warm_seconds=0))
    assert (bundle.read_text("chat_template.jinja"), bundle.manifest.stop_tokens) == ("tuned", [257])


def test_an_adapter_s_vocabulary_in_an_older_format_must_be_its_base_s(checkpoints, tmp_path):
    save_adapter(checkpoints("llama"), adapter := tmp_path / "adapter")
    byte_tokenizer().model.save(str(adapter))
    (adapter / "added_tokens.json").write_text('{"<new>": 258}')
    with edgekit.load(edgekit.export(adapter, tmp_path / "out", warm_seconds=0)) as model:
        assert model.count_tokens("a<new>", raw=True) == 2
    for name, content in {"tokenizer.model": "pieces", "vocab.json": '{"a": 0}'}.items():
        (adapter / name).write_text(content)
        with pytest.raises(edgekit.CheckpointError, match=f"has a {name} of its own"):
            edgekit.export(adapter, tmp_path / "other")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_bin_checkpoint_loads_and_its_code_does_not_run(checkpoints, tmp_path, is_zip):
    folder = shutil.copytree(checkpoints("qwen2"), tmp_path / "in", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = safetensors.torch.load_file(checkpoints("qwen2") / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    expected = reference_logits(checkpoints("qwen2"), [*TOKENS, VOCABULARY - 1])
    assert relative_error(exported_logits(folder, tmp_path / "out"), expected) < 1e-4
    torch.save(tensors | {"x": Trap(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(edgekit.CheckpointError, match="holds more than tensors"):
        edgekit.export(folder, tmp_path / "other")
    assert not (tmp_path / "ran").exists()
