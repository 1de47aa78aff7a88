"""Tokenizers, templates, stop tokens and sampling settings."""

import pytest

import edgekit
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.hub import Source
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import TEMPLATE
from support.gguf_files import File

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
KEY = "tokenizer.ggml."


@pytest.fixture
def text_of(llama, tmp_path):
    def read(file: File = llama, **settings):
        path = file.changed({KEY + key: value for key, value in settings.items()}).write(tmp_path / "a.gguf")
        return Original(Source(str(path))).text

    return read


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-2", "We|'|LL| pay| 12345| toMorrow|./|Ċ| Ã©|ÌĤ"),
        ("smollm", "We|'|LL| pay| |1|2|3|4|5| toMorrow|./|Ċ| Ã©|ÌĤ"),
        ("llama-bpe", "We|'LL| pay| |123|45| toMorrow|./Ċ| Ã©|ÌĤ"),
        ("qwen2", "We|'LL| pay| |1|2|3|4|5| toMorrow|./Ċ| Ã©|ÌĤ"),
        ("qwen35", "We|'LL| pay| |1|2|3|4|5| toMorrow|./Ċ| Ã©ÌĤ"),
        ("tekken", "We|'LL| pay| |1|2|3|4|5| to|Morrow|./Ċ| Ã©ÌĤ"),
        ("gpt-4o", "We'LL| pay| |123|45| to|Morrow|./Ċ| Ã©ÌĤ"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(text_of, name, pieces):
    found = text_of(pre=name).tokenizer.pre_tokenizer.pre_tokenize_str("We'LL pay 12345 toMorrow./\n é\u0302")
    assert "|".join(piece for piece, _ in found).replace("Ġ", " ") == pieces


@pytest.mark.parametrize("name", ["brand-new", "default", None])
def test_an_unknown_pre_tokenizer_is_never_guessed(text_of, name):
    with pytest.raises(edgekit.CheckpointError, match=f"pre-tokenizer '{name or 'default'}'.*llama-bpe"):
        text_of(pre=name)


def test_merges_whole_words_and_added_tokens(llama, text_of):
    tokens = [*llama.settings[f"{KEY}tokens"][:258], "bc", "ab", "abc", "<think>", "[PAD262]"]
    types = [NORMAL] * 256 + [CONTROL] * 2 + [NORMAL] * 3 + [USER_DEFINED, UNUSED]
    own = {"tokens": tokens, "token_type": types, "merges": ["b c", "a b", "ab c"]}
    plain = text_of(**own).tokenizer
    assert (found := plain.encode("abc<think></s>")).tokens == ["a", "bc", "<think>", "</s>"]
    assert found.ids[1:] == [258, 261, 257] and plain.get_vocab_size() == 262
    assert plain.decode(found.ids) == "abc<think>"
    assert text_of(**own, pre="llama-bpe").tokenizer.encode("abc").ids == [256, 260]
    assert text_of(**own, pre="llama-bpe", add_bos_token=False).tokenizer.encode("abc").ids == [260]
    assert text_of(pre="qwen2").tokenizer.encode("e\u0301").ids == plain.encode("é").ids
    with pytest.raises(edgekit.CheckpointError, match="merges 'x' and 'y'"):
        text_of(merges=["x y"])


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(text_of, converted):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -2.0, "▁a": -1.0}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "  ", "<|end|>", *pieces]
    own = {"model": "llama", "pre": "default", "tokens": tokens, "scores": [0.0] * 7 + [*pieces.values()]}
    own |= {"token_type": [UNKNOWN, CONTROL, CONTROL, BYTE, BYTE, USER_DEFINED, CONTROL] + [NORMAL] * 7}
    text = text_of(**own, bos_token_id=None)
    found = text.tokenizer.encode("cabc é</s>a")
    assert found.tokens == ["<s>", "▁", "c", "a", "bc", "▁", "<0xC3>", "<0xA9>", "</s>", "▁a"]
    assert text.tokenizer.decode(found.ids) == "cabc é a" and text.stop_tokens == [2, 6]
    gemma = text_of(**own, add_space_prefix=False).tokenizer
    assert gemma.encode("a  a").ids == [8, 5, 8] and gemma.decode([8, 5, 8]) == "a  a"
    phi = text_of(converted("phi3")[1], **own).tokenizer
    assert phi.encode("<|end|>\na").ids == [6, 13]


def test_gpt_oss_goes_on_after_the_end_of_a_message(llama, text_of):
    tokens = [*llama.settings[f"{KEY}tokens"][:258], "<|end|>", "<|return|>", "<|call|>"]
    assert text_of(tokens=tokens, token_type=[NORMAL] * 256 + [CONTROL] * 5).stop_tokens == [259, 260]


def test_templates_stop_tokens_and_sampling_reach_the_bundle(llama, tmp_path):
    tokens = [*llama.settings[f"{KEY}tokens"][:258], "<|im_end|>", "<turn>", "<eos>", "[PAD261]", "[PAD262]"]
    types = [NORMAL] * 256 + [CONTROL] * 4 + [NORMAL, UNUSED, UNUSED]
    text = {"tokens": tokens, "token_type": types, "eos_token_id": 257, "eot_token_id": 259, "suppress_tokens": [7]}
    settings = {KEY + key: value for key, value in text.items()} | {"tokenizer.chat_template.tool_use": "with tools"}
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.1}
    path = llama.changed(settings | {f"general.sampling.{key}": x for key, x in sampling.items()}).write(
        tmp_path / "a.gguf"
    )
    bundle = Bundle(edgekit.export(path, tmp_path / "out", warm_seconds=0))
    assert bundle.manifest.stop_tokens == [257, 258, 259]
    assert bundle.manifest.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1, "suppress_tokens": [7]}
    assert bundle.manifest.generation == expected
    assert {TEMPLATE, "with tools"} == {path.read_text() for path in bundle.folder.glob("*.jinja")}
    assert Original(Source(str(llama.write(path)))).text.generation == {}
