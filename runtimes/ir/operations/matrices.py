"""The operations that read a weight matrix."""

from typing import Any

from array_api_compat import array_namespace

from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.operations.definition import MATRIX, ROWS, VECTOR, Cost, Tensor, operation, require


def _embed_width(tokens: str, table: Any) -> int:
    require(not WeightFormat.of(table).has_zero_points, "the table has zero points")
    return int(table.shape[1])


@operation(
    "tokens",
    MATRIX,
    width=_embed_width,
    onnx="""
    Embed (tokens, table) => (y) {
        rows = Gather (table, tokens)
        y = Cast <to = 1> (rows)
    }
    QuantizedEmbed <bits, group_size, inputs, outputs> (tokens, codes, scales) => (y) {
        zero = Constant <value_int = 0> ()
        two = Constant <value_int = 2> ()
        eight = Constant <value_int = 8> ()
        bit_count = Constant <value_int: int = @bits> ()
        levels = Pow (two, bit_count)
        middle = Div (levels, two)
        shifts = Range (zero, eight, bit_count)
        divisors = Pow (two, shifts)
        last_axis = Constant <value_ints = [-1]> ()
        bytes = Gather (codes, tokens)
        wide_bytes = Cast <to = 7> (bytes)
        byte_columns = Unsqueeze (wide_bytes, last_axis)
        shifted = Div (byte_columns, divisors)
        unsigned = Mod (shifted, levels)
        signed = Sub (unsigned, middle)
        by_group_shape = Constant <value_ints = [0, 0, -1]> ()
        by_group = Reshape (signed, by_group_shape)
        values = Cast <to = 1> (by_group)
        half_scales = Gather (scales, tokens)
        row_scales = Cast <to = 1> (half_scales)
        scale_columns = Unsqueeze (row_scales, last_axis)
        scaled = Mul (values, scale_columns)
        y = Flatten <axis = 1> (scaled)
    }
    """,
)
def embed(tokens: Tensor, table: Tensor) -> Tensor:
    return array_namespace(table).take(table, tokens, axis=0)


@operation("tokens", MATRIX, width=_embed_width, version=2, onnx=embed.onnx.replace("Embed", "MappedEmbed"))
def mapped_embed(tokens: Tensor, table: Tensor) -> Tensor:
    """An Embed whose table stays in the bundle's file, of which a step reads only its own tokens' rows."""
    return embed.reference(tokens, table)


def _linear_width(x: Any, weight: Any) -> int:
    require(weight.shape[1] == x.width, f"its matrix takes {weight.shape[1]} inputs, not {x.width}")
    return int(weight.shape[0])


@operation(
    ROWS,
    MATRIX,
    width=_linear_width,
    cost=Cost(launches=1, multiplies_matrix=True),
    onnx="""
    Linear (x, weight) => (y) {
        wide = Cast <to = 1> (weight)
        y = Gemm <transB = 1> (x, wide)
    }
    QuantizedLinear <bits, group_size, inputs, outputs> (x, codes, scales) => (y) {
        wide_scales = Cast <to = 1> (scales)
        y = com.microsoft.MatMulNBits <
            K: int = @inputs, N: int = @outputs, bits: int = @bits, block_size: int = @group_size, accuracy_level = 4
        > (x, codes, wide_scales)
    }
    AsymmetricLinear <bits, group_size, inputs, outputs> (x, codes, scales, zeros) => (y) {
        wide_scales = Cast <to = 1> (scales)
        y = com.microsoft.MatMulNBits <
            K: int = @inputs, N: int = @outputs, bits: int = @bits, block_size: int = @group_size, accuracy_level = 4
        > (x, codes, wide_scales, zeros)
    }
    """,
)
def linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


def _shortlist_width(logits: Any, tokens: Any) -> int:
    require(tokens.shape[0] <= logits.width, "it lists more tokens than there are")
    return int(logits.width)


@operation(
    ROWS, VECTOR, width=_shortlist_width, version=3, onnx="Shortlist (logits, tokens) => (y) { y = Identity (logits) }"
)
def shortlist(logits: Tensor, tokens: Tensor) -> Tensor:
    """Lets a backend leave out of the LM head before it all but these tokens and those of its history's words."""
    return logits
