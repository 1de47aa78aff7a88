import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

import edgekit
from edgekit.errors import InputError
from edgekit.runtimes.text.chat_template import ChatTemplate
from edgekit.runtimes.text.detokenizer import Detokenizer
from edgekit.runtimes.text.stop_strings import StopStrings
from support.chats import encode_chat
from support.checkpoints import byte_tokenizer, edit_json

BYTES = byte_tokenizer()
HELLO = [{"role": "user", "content": "<é>"}]


def pieces(tokenizer, tokens, stop=(), preceding=()):
    detokenizer, stops, found = Detokenizer(tokenizer, preceding), StopStrings(stop, {}), []
    for token in tokens:
        found.append(stops.release(detokenizer.push(token)))
        if stops.is_found:
            return found
    return [*found, stops.release(detokenizer.flush()) + stops.give_up()]


def test_characters_are_never_split():
    text = "a 🎉 幺 ď"
    tokens = BYTES.encode(text).ids
    assert [piece for piece in pieces(BYTES, tokens) if piece] == list(text)
    for cap in range(len(tokens)):
        assert "".join(pieces(BYTES, tokens[:cap])) == BYTES.decode(tokens[:cap])


@given(st.lists(st.lists(st.sampled_from(BYTES.encode("a 🎉幺<s>").ids), min_size=1, max_size=3), max_size=12))
def test_tokens_of_any_bytes_join_to_the_whole_text(groups):
    words = ["".join(map(BYTES.id_to_token, group)) for group in groups]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(dict.fromkeys(words))}))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    tokens = [tokenizer.token_to_id(word) for word in words]
    assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_sentencepiece_spaces_survive():
    words = ["▁the", "▁cat", "s", "▁", "<0xC4>", "<0x8F>"]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "s"))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert "".join(pieces(tokenizer, [0, 6, 1, 2, 3, 4, 5, 3, 0])) == "the cats ď  the"
    assert "".join(pieces(tokenizer, [1, 2], preceding=[0])) == " cats"
    assert "".join(pieces(tokenizer, [1], preceding=[0, 4, 5])) == " cat"
    assert "".join(pieces(tokenizer, [0, 4, 5, 4])) == "theď\ufffd"
    assert "".join(pieces(tokenizer, [0, 4, 5, 4, 1, 1])) == "theď\ufffd cat cat"


@given(st.text("abé", max_size=20), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_complete(text, stops):
    end = next((end for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), None)
    expected = text if end is None else text[: min(text.find(stop) for stop in stops if stop in text[:end])]
    assert "".join(pieces(BYTES, BYTES.encode(text).ids, stops)) == expected


def test_only_a_possible_stop_string_is_held_back():
    assert pieces(BYTES, BYTES.encode("aENbE").ids, ["END"]) == ["a", "", "", "ENb", "", "E"]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_llama_2_tokenizer_with_an_added_token_agrees_with_transformers(checkpoint, legacy):
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(words[:3])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    added = {token: {"content": word, "special": True} for token, word in [*enumerate(words[:3]), (262, "<|end|>")]}
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "eos_token": "<|end|>"}
    edit_json(checkpoint / "tokenizer_config.json", added_tokens_decoder=added, **settings)
    text, oracle = "a é</s>a<|end|>a a", transformers.AutoTokenizer.from_pretrained(checkpoint)
    with edgekit.load(checkpoint) as model:
        codec, messages = model._session.codec, [{"role": "user", "content": "a é"}]
        assert codec.encode_plain(text) == oracle.encode(text, add_special_tokens=False)
        wanted = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert encode_chat(codec, messages, None, {}) == wanted
        assert model._session.stop_tokens == {262}
        # As text, the tokens' spellings are cut as any other bytes are, and no space comes or goes.
        spelled, other = (encode_chat(codec, each, None, {}) for each in (text, text.replace("<", "{")))
        assert [words.index("<0x7B>") if x == words.index("<0x3C>") else x for x in spelled] == other


def test_templates_have_what_transformers_gives_them():
    source = (
        "{{ bos_token }}{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}"
        "{% endfor %}{{ strftime_now('%Y') | length }}{{ mood }}"
    )
    rendered = ChatTemplate(source, {"bos_token": "<s>"}).render(HELLO * 2, {"mood": "!"})
    assert rendered == '<s>{"role": "user", "content": "<é>"}4!'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'edgekit.json' %}", "no loader"),
        ("{% if %}", "not valid"),
    ],
)
def test_templates_are_sandboxed_and_fail_clearly(source, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(source, {}).render(HELLO, {})
