"""What `plan` recommends or advises where the default export is too large."""

import json
import re
from dataclasses import replace

import pytest

import edgekit
from edgekit.exporters.quantization.precision import Precision
from edgekit.planning.planned_model import PlannedModel
from edgekit.planning.search import ConfigurationSearch, precision_flags
from edgekit.profiles.catalogue import look_up
from edgekit.runtimes.backends.kernel_formats import group_values
from edgekit.runtimes.ir.formats import QUANTIZED_FORMATS
from support.formats import random_matrix

MODEL_14B = {"model_type": "llama", "vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 17408}
MODEL_14B |= {"num_hidden_layers": 40, "num_attention_heads": 40, "num_key_value_heads": 8}
MODEL_14B |= {"max_position_embeddings": 32768}


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    ((folder := tmp_path_factory.mktemp("14b")) / "config.json").write_text(json.dumps(MODEL_14B))
    return ConfigurationSearch(PlannedModel(str(folder)), look_up("orin-nano-8gb"))


def just_fitting(search, precision, context):
    lacking = search.configure(precision, (), None).shortfall(context)
    return replace(search, device=replace(search.device, memory_bytes=search.device.memory_bytes + lacking))


def test_14b_on_an_8gb_board_is_given_a_size_that_fits(search):
    with pytest.raises(edgekit.ResourceError) as refusal:
        search.plan([])
    size = int(re.search(r"--max-size (\d+)MB", str(refusal.value))[1]) * 10**6
    assert size > 4.5e9 and replace(search, max_size=size).fit(Precision(), ()).context == 4096


def test_a_narrower_width_is_advised_and_never_chosen(search):
    with pytest.raises(edgekit.ResourceError, match="; or --quant int3 --calibrate auto; or --prune"):
        just_fitting(search, Precision("int3"), 512).plan([])


def test_the_default_mix_is_given_up_before_the_context_or_the_head(search):
    plain = Precision(head_quant="int8")
    best = just_fitting(search, plain, 4096).plan([]).recommended
    assert (precision_flags(best.precision), best.context) == (["--quant", "int4", "--head-quant", "int8"], 4096)
    assert just_fitting(search, plain, 512).with_head_that_fits(Precision(), ()) == plain
    assert just_fitting(search, Precision(), 4096).with_head_that_fits(Precision(), ()) == Precision()


@pytest.mark.parametrize("format", [each for each in QUANTIZED_FORMATS if each.scale_type.is_integer], ids=str)
def test_quantized_scales_count_as_the_kernels_hold_them(format):
    matrix = random_matrix(format, 16, 256)
    held = matrix.codes.nbytes + sum(part.nbytes for part in group_values(matrix))
    assert held == 16 * 256 * (format.bytes_per_weight + format.padding_per_weight)
