import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from edgekit.errors import InputError
from edgekit.runtimes.text.chat_template import ChatTemplate
from edgekit.runtimes.text.detokenizer import Detokenizer
from support.checkpoints import byte_tokenizer

BYTES = byte_tokenizer()
HELLO = [{"role": "user", "content": "<é>"}]


def pieces(decode, tokens, stop=(), preceding=()):
    detokenizer, found = Detokenizer(decode, list(stop), list(preceding)), []
    for token in tokens:
        found.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    return [*found, detokenizer.flush()]


def test_characters_are_never_split():
    text = "a 🎉 幺 ď"
    tokens = BYTES.encode(text).ids
    assert [piece for piece in pieces(BYTES.decode, tokens) if piece] == list(text)
    for cap in range(len(tokens)):
        assert "".join(pieces(BYTES.decode, tokens[:cap])) == BYTES.decode(tokens[:cap])


@given(st.lists(st.lists(st.sampled_from(BYTES.encode("a 🎉幺<s>").ids), min_size=1, max_size=3), max_size=12))
def test_tokens_of_any_bytes_join_to_the_whole_text(groups):
    def decode(tokens):
        return BYTES.decode([byte for token in tokens for byte in groups[token]])

    tokens = list(range(len(groups)))
    assert "".join(pieces(decode, tokens)) == decode(tokens)


def test_sentencepiece_spaces_survive():
    words = ["▁the", "▁cat", "s", "▁", "<0xC4>", "<0x8F>"]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "s"))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert "".join(pieces(tokenizer.decode, [0, 6, 1, 2, 3, 4, 5, 3, 0])) == "the cats ď  the"
    assert "".join(pieces(tokenizer.decode, [1, 2], preceding=[0])) == " cats"


@given(st.text("abé", max_size=20), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_complete(text, stops):
    end = next((end for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), None)
    expected = text if end is None else text[: min(text.find(stop) for stop in stops if stop in text[:end])]
    assert "".join(pieces(BYTES.decode, BYTES.encode(text).ids, stops)) == expected


def test_only_a_possible_stop_string_is_held_back():
    assert pieces(BYTES.decode, BYTES.encode("aENbE").ids, ["END"]) == ["a", "", "", "ENb", "", "E"]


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
