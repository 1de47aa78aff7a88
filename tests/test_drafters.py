import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

import edgekit
from edgekit.errors import BundleError
from edgekit.exporters.drafts import recycling_table
from edgekit.exporters.synthetic_text import Sample
from edgekit.exporters.writers.bundle import record_new_files
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import NGRAM_TABLE, WARM_TABLES
from edgekit.runtimes.drafters import DRAFTERS, suffix, token_recycling
from edgekit.runtimes.drafters.contract import Node, Round, recent_tokens
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.sampling.params import SamplingParams
from edgekit.runtimes.sampling.scores import Scores


@pytest.fixture
def sequence(model):
    return model._session.backend.new_sequence(TARGET)


def make(model, name, sequence=None, text=()):
    drafter = DRAFTERS[name](model._session.bundle)
    if sequence:
        drafter.begin(sequence, list(text), SamplingParams(), None)
    return drafter


def node(*tokens):
    return Node(recent_tokens(list(tokens)))


def proposed(drafter, sequence, *tokens):
    """Likeliest first."""
    (proposals,) = drafter.expand(sequence, [node(*tokens)])
    odds = Counter()
    for token, estimate in proposals:
        odds[token] += estimate.odds
    return [token for token, _ in odds.most_common()]


def teach(drafter, sequence, text, start=1):
    for end in range(start, len(text)):
        root = node(*text[:end][-8:])
        drafter.observe(sequence, Round([root], Scores([[text[end]]], [[0.9]], None), [root], [text[end]]))


@pytest.mark.parametrize("name", DRAFTERS)
def test_every_drafter_learns_a_text_and_a_new_one_knows_nothing_of_it(model, sequence, name):
    text, drafter = list(range(10, 40)), make(model, name, sequence)
    before = [proposed(drafter, sequence, *text[:end]) for end in range(1, 30)]
    drafter.begin(sequence, text[:1], SamplingParams(), None)
    teach(drafter, sequence, text)
    drafter.begin(sequence, text[:1], SamplingParams(), None)
    assert [proposed(drafter, sequence, *text[:end])[0] for end in range(1, 30)] == text[1:]
    assert [proposed(make(model, name, sequence), sequence, *text[:end]) for end in range(1, 30)] == before


def test_suffixes_prefer_the_longest_match_and_then_the_commonest(model, sequence):
    drafter = make(model, "suffix")
    drafter.begin(sequence, [1, 2, 3, 7, 9, 3, 8, 9, 3, 8, 5, 3, 6], SamplingParams(), None)
    assert proposed(drafter, sequence, 1, 2, 3) == [7]
    assert proposed(drafter, sequence, 4, 3)[0] == 8
    assert proposed(drafter, sequence, 4) == []


def test_a_prompt_that_returns_is_not_counted_twice(model, sequence):
    drafter = make(model, "suffix")
    for prompt in ([1, 2], [1, 2], [1, 2], [1, 2, 5, 1, 3, 6, 1, 3]):
        drafter.begin(sequence, prompt, SamplingParams(), None)
    assert proposed(drafter, sequence, 9, 1) == [3, 2]


def write_copy(model, sequence, source, written, chunk):
    """The suffix drafter's proposals after the model has written this, in rounds of `chunk` tokens."""
    text, drafter = list(source), make(model, "suffix")
    drafter.begin(sequence, text, SamplingParams(), None)
    for first in range(0, len(written), chunk):
        committed = written[first : first + chunk]
        path = [node(*text, *committed[:depth]) for depth in range(len(committed))]
        for depth, each in enumerate(path):
            each.depth = depth
        text += committed
        drafter.observe(sequence, Round(path, None, path, committed))
    return proposed(drafter, sequence, *text)


SOURCE = [10, 11, 12, 13, 14, 15, 7, 16, 17, 7, 40, 7, 40, 99]


@pytest.mark.parametrize("chunk", [1, 3, 20])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ([10, 11, 12, 13, 50], {14, 15, 7}),  # an insertion, or a replacement of one or two tokens
        ([10, 11, 12, 13, 50, 51, 52], set()),
        ([10, 11, 12, 13, 50, 51, 52, 7], {16}),  # though 7 is more often followed by 40
        ([10, 11, 12, 7], {16}),  # a deletion
        ([10, 11, 12, *range(50, 58), 7], {40}),  # the copy has been given up
        ([7, 40, 99, 60, 61, 10, 11, 12, 50, 7], {16}),  # one that ran into the text's end does not follow itself
    ],
)
def test_a_copy_is_resumed_after_an_edit(model, sequence, written, expected, chunk):
    found = write_copy(model, sequence, SOURCE, written, chunk)
    assert set(found[: max(len(expected), 1)]) == expected


def test_a_new_prompt_is_not_copied_from_the_positions_of_the_last(model, sequence):
    drafter = make(model, "suffix", sequence, [5, 1, 2, 3, 8, 9])
    drafter.begin(sequence, text := [5, 20, 21, 22, 23, 1, 2], SamplingParams(), None)
    text.append(3)
    teach(drafter, sequence, text, start=len(text) - 1)
    assert proposed(drafter, sequence, *text) == [8]


def test_a_prompt_that_returns_can_be_copied_from_again(model, sequence):
    drafter = make(model, "suffix")
    drafter.begin(sequence, text := list(SOURCE), SamplingParams(), None)
    for written in ([10, 11, 12, 13], [10, 11, 12, 7]):
        for token in written:
            text.append(token)
            teach(drafter, sequence, text, start=len(text) - 1)
        found = proposed(drafter, sequence, *text)
        drafter.begin(sequence, text := list(SOURCE), SamplingParams(), None)
    assert found[0] == 16


def test_the_texts_that_a_drafter_follows_count_as_memory(model, sequence):
    assert make(model, "suffix", sequence, [1] * 10_000).learnt_bytes > 1_000_000


def test_a_template_s_token_that_the_model_lacks_does_not_fail_the_warm_table(checkpoint, tmp_path):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokenizer.add_tokens([f"<added{number}>" for number in range(40)])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    (checkpoint / "chat_template.jinja").write_text("<added39>user:{{ messages[0].content }}")
    bundle = Bundle(edgekit.export(checkpoint, tmp_path / "out", warm_seconds=600))
    assert len(bundle.read_arrays(NGRAM_TABLE)["ngrams"]) == bundle.target.vocabulary


def with_tables(folder, tables):
    manifest = Bundle(folder).manifest
    for name, arrays in tables.items():
        safetensors.numpy.save_file(arrays, folder / name)
    record_new_files(replace(manifest, files={k: v for k, v in manifest.files.items() if k not in tables}), folder)
    return Bundle(folder)


def recycler(bundle, sequence):
    drafter = DRAFTERS["recycling"](bundle)
    drafter.begin(sequence, [], SamplingParams(), None)
    return drafter


def test_recycling_starts_from_the_model_s_own_ranking(model, sequence, monkeypatch):
    monkeypatch.setattr(recycling_table, "WRITTEN_PER_NGRAM", 0)
    session = model._session
    context = session.codec.encode_raw(recycling_table.CONTEXT_TEXT)
    tables = recycling_table.make_warm_tables(session.bundle, session.backend, context, 600, lambda seconds: None)
    table = tables[WARM_TABLES[0]]
    assert sorted(table["tokens"]) == list(range(session.bundle.target.vocabulary))
    firsts = {token: row[0] for token, row, probs in zip(*table.values(), strict=True) if probs[0] and token < 60}
    assert len(firsts) > 10
    assert all(first == model.logits([*context, token])[-1].argmax() for token, first in firsts.items())


def test_an_export_has_the_commonest_ngrams_of_the_model_s_own_text(model):
    bundle = model._session.bundle
    table = bundle.read_arrays(NGRAM_TABLE)
    assert len(table["ngrams"]) == bundle.target.vocabulary and set((table["ngrams"] >= 0).sum(1)) == {2, 3}
    assert list(table["counts"]) == sorted(table["counts"], reverse=True)
    assert sum((bundle.folder / name).stat().st_size for name in WARM_TABLES) < 1000 + recycling_table.most_table_bytes(
        bundle.target.vocabulary
    )


def test_the_warm_table_gives_the_mean_ranking_after_the_longest_ngram(bundle, sequence):
    means = recycling_table.MeanRankings()
    for text, probs in (([1, 2, 3], [0.9, 0.1]), ([4, 2, 3], [0.2, 0.8]), ([5, 2, 3], [0.1, 0.9]), ([6, 3], [1.0, 0])):
        means.add_text(Sample(np.array([*text, 7]), np.array([[7, 8]]), np.array([probs]), None))
    tables = means.tables(most_tokens=9, most_ngrams=2)
    assert tables[NGRAM_TABLE]["ngrams"].tolist() == [[2, 3, -1], [6, 3, -1]]
    assert tables[NGRAM_TABLE]["chances"][0, :3] == pytest.approx([0.6, 0.4, 0], abs=1e-3)
    tables = means.tables(most_tokens=0, most_ngrams=9)
    drafter = recycler(with_tables(bundle, tables), sequence)
    assert [proposed(drafter, sequence, *text) for text in ([1, 2, 3], [9, 2, 3], [9, 3])] == [[7, 8], [8, 7], []]


@pytest.mark.parametrize("change", [{"counts": None}, {"counts": np.ones(1, "f")}, {"chances": np.ones((263, 2), "f")}])
def test_a_damaged_table_is_named(bundle, sequence, change):
    arrays = {name: x for name, x in (Bundle(bundle).read_arrays(NGRAM_TABLE) | change).items() if x is not None}
    with pytest.raises(BundleError, match=NGRAM_TABLE):
        recycler(with_tables(bundle, {NGRAM_TABLE: arrays}), sequence)


@pytest.fixture
def cold_recycler(bundles, sequence):
    return recycler(Bundle(bundles("llama3", warm_seconds=0)), sequence)


def verify(drafter, sequence, rankings, chosen):
    """A round whose root, token 1, has children 2 and 3 that are both rejected."""
    nodes = [root := node(1), Node(node(1, 2).recent, root), Node(node(1, 3).recent, root)]
    for row, each in enumerate(nodes):
        each.row = row
    scores = Scores([[*each] for each in rankings], [[*each.values()] for each in rankings], None)
    drafter.observe(sequence, Round(nodes, scores, nodes[:1], [chosen]))


def test_recycling_learns_from_rejected_nodes_but_not_from_nan(cold_recycler, sequence):
    verify(cold_recycler, sequence, [{5: 0.9}, {6: 0.9}, {0: float("nan")}], chosen=5)
    later = [Node(node(9, token).recent, node(9)) for token in (2, 3)]
    assert [[token for token, _ in each] for each in cold_recycler.expand(sequence, later)] == [[6], []]


def test_after_a_miss_recycling_tries_what_followed_the_rejected_drafts_and_the_runners_up(cold_recycler, sequence):
    verify(cold_recycler, sequence, [{5: 0.6, 3: 0.3}, {20: 0.9}, {30: 0.9}], chosen=5)
    assert proposed(cold_recycler, sequence, 1, 5) == [30, 20, 3]
    assert cold_recycler.expand(sequence, [Node(node(1, 5, 9).recent, node(1, 5))]) == [[]]
    cold_recycler.begin(sequence, [1, 5], SamplingParams(), None)
    assert proposed(cold_recycler, sequence, 1, 5) == []


def test_tables_are_bounded(model, sequence, monkeypatch):
    monkeypatch.setattr(suffix, "MAX_SUFFIXES", 500)
    monkeypatch.setattr(token_recycling, "MAX_CONTEXTS", 500)
    text, suffixes, recycled = (
        random.Random(0).choices(range(200), k=3000),
        make(model, "suffix"),
        make(model, "recycling", sequence),
    )
    suffixes.begin(sequence, text, SamplingParams(), None)
    teach(recycled, sequence, text)
    assert max(len(suffixes._followers), len(recycled._seen)) <= 503
    assert proposed(suffixes, sequence, *text[:-1]) == proposed(recycled, sequence, *text[:-1])[:1] == text[-1:]
