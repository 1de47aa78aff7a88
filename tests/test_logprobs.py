"""Tokens' bytes, and the log probabilities that spell an answer with them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from edgekit.runtimes.decoding.result import Result, Stats
from edgekit.runtimes.text.token_bytes import TokenBytes
from edgekit.server.logprobs import Logprobs
from support.checkpoints import byte_tokenizer

LLAMA_2 = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
EURO = ["<0xE2>", "<0x82>", "<0xAC>"]


def sentencepiece(steps=LLAMA_2):
    words = ["▁Oh", "▁yes", "▁", "é", "!", "!?", *EURO]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(["<think>", "</think>", "<call>"])
    return tokenizer


def logprobs(tokenizer, ids, answer, other=0):
    result = Result(answer, ids, "stop", 0, Stats(), logprobs=[{other: float("-inf"), token: -1.0} for token in ids])
    return Logprobs(result, answer, 2, TokenBytes(tokenizer))


@pytest.mark.parametrize("steps", [LLAMA_2, LLAMA_2[:3], [decoders.Metaspace(), decoders.ByteFallback()]])
def test_sentencepiece_s_tokens_keep_their_spaces_and_bytes(steps):
    token_bytes = TokenBytes(sentencepiece(steps), stop_tokens=[4])
    expected = [b" Oh", b" ", "é".encode(), b"\xe2", b"</s>", b"<think>", b""]
    assert [token_bytes[token] for token in (0, 2, 3, 6, 9, 10, 99)] == expected and token_bytes.special == {4, 9}


@given(st.text())
def test_a_byte_level_tokenizer_s_tokens_spell_any_text(text):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["a b", "日本"])
    token_bytes, text = TokenBytes(tokenizer), f"{text}a b日本"
    assert b"".join(token_bytes[token] for token in tokenizer.encode(text).ids) == text.encode()


@given(st.lists(st.integers(0, 260)))
def test_entries_spell_whatever_the_tokens_decode_to(ids):
    answer = (tokenizer := byte_tokenizer()).decode(ids)
    entries = list(logprobs(tokenizer, ids, answer).for_chat()["content"])
    assert "".join(entry["token"] for entry in entries) == answer and len(entries) == sum(x < 256 for x in ids)
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace") == answer


@pytest.mark.parametrize(
    ("pieces", "answer", "tokens", "offsets"),
    [
        (["▁Oh", "▁yes", *EURO, "!", "</s>"], "Oh yes€!", ["Oh", " yes", "", "", "€", "!"], [0, 2, 6, 6, 6, 7]),
        (["▁Oh", "</s>", "▁yes"], " Oh yes", [" Oh", " yes"], [0, 3]),
        (["▁", "é", "!?", "▁yes"], "é!", ["é", "!"], [0, 1]),  # the stop string is "? yes"
        (["<think>", "!?", "</think>", "!"], "!", ["!"], [0]),
        (["▁yes", "<call>", "▁yes", "!"], "yes", ["yes"], [0]),
        (["<call>", "!", "</s>"], "", [], []),
        (["▁Oh", *EURO[:2]], "Oh\ufffd\ufffd", ["Oh", "", "\ufffd"], [0, 2, 2]),
        (["▁Oh", "<call>", "▁yes", "<call>", "!"], "Oh!", ["Oh", "!"], [0, 2]),
    ],
)
def test_entries_cover_the_answer_alone(pieces, answer, tokens, offsets):
    tokenizer = sentencepiece()
    found = logprobs(tokenizer, [*map(tokenizer.token_to_id, pieces)], answer).for_completion()
    assert (list(found["tokens"]), list(found["text_offset"])) == (tokens, offsets)
    assert [best[token] for token, best in zip(tokens, found["top_logprobs"], strict=True)] == [-1] * len(tokens)


def test_an_alternative_that_is_part_of_a_character_shows_its_bytes():
    (entry,) = logprobs(sentencepiece(), [0], "Oh", other=6).for_chat()["content"]
    assert entry["top_logprobs"] == [
        {"token": "\\xe2", "logprob": -9999, "bytes": [0xE2]},
        {"token": "Oh", "logprob": -1, "bytes": list(b"Oh")},
    ]
