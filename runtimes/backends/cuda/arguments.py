"""The structures and constants of kernels/cuda, under the same names."""

import ctypes
from enum import IntEnum
from typing import Any

CHUNK = 64
OPERAND_ROWS = 512 + 8
STRIP = 32
CACHE_BLOCK = 64
MAX_MOVES = 64
MAX_SELECTED = 64


class Epilogue(IntEnum):
    STORE = 0
    GATE = 1
    PLACE_HEADS = 2


OPERATIONS = (
    "add",
    "multiply",
    "silu",
    "gather_rows",
    "angles",
    "rotary",
    "columns",
    "concatenate",
    "spread",
    "gelu",
    "softcap",
)
"""The kinds of instruction that the `elementwise` kernel takes, by number."""


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def _pointers(names: str) -> list[tuple[str, Any]]:
    return _fields(ctypes.c_uint64, names)


def _integers(names: str) -> list[tuple[str, Any]]:
    return _fields(ctypes.c_int, names)


def _floats(names: str) -> list[tuple[str, Any]]:
    return _fields(ctypes.c_float, names)


class Output(ctypes.Structure):
    _fields_ = _pointers("floats operand") + _integers("width")


class Matrix(ctypes.Structure):
    _fields_ = _pointers("codes scales") + _integers("tiles chunks groups bits group_shift shifted")


class Heads(ctypes.Structure):
    _fields_ = (
        *_pointers("step queries query_angles key_angles"),
        *_integers("query_heads key_heads size strips first_strip all_strips bits"),
    )


class TrailingNorm(ctypes.Structure):
    _fields_ = (
        *_pointers("weight"),
        ("output", Output),
        *_pointers("arrivals"),
        *_integers("threads"),
        *_floats("epsilon"),
    )


class MatmulArguments(ctypes.Structure):
    _fields_ = (
        ("matrix", Matrix),
        *_pointers("operand rows bias addend"),
        ("output", Output),
        ("heads", Heads),
        ("norm", TrailingNorm),
        *_integers("splits epilogue gates_with_gelu"),
    )


class AttentionArguments(ctypes.Structure):
    _fields_ = (
        ("heads", Heads),
        ("output", Output),
        *_pointers("records arrivals"),
        *_integers("window bidirectional parts sinks"),
        *_floats("scale cap"),
    )


class EmbedArguments(ctypes.Structure):
    _fields_ = (*_pointers("step"), ("table", Matrix), ("output", Output))


class RowArguments(ctypes.Structure):
    _fields_ = (
        *_pointers("step rows first second"),
        ("output", Output),
        *_integers("first_stride second_stride operation piece"),
        *_floats("factor"),
    )


class HeadSource(ctypes.Structure):
    _fields_ = _pointers("rows norm") + _integers("stride") + _floats("epsilon")


class PlaceArguments(ctypes.Structure):
    _fields_ = (("heads", Heads), *_fields(HeadSource, "queries keys values"))


class KeepArguments(ctypes.Structure):
    _fields_ = (
        *_pointers("cache"),
        *_integers("bits all_strips first_slot count"),
        ("slots", ctypes.c_int * MAX_MOVES),
    )


class PackArguments(ctypes.Structure):
    _fields_ = (("matrix", Matrix), *_pointers("codes scales lines"), *_integers("inputs"))


class ReadArguments(ctypes.Structure):
    _fields_ = _pointers("memory count")


class RankArguments(ctypes.Structure):
    _fields_ = _pointers("step logits slices arrivals candidates chances") + _integers("vocabulary")


class SampleArguments(ctypes.Structure):
    _fields_ = _pointers("step logits penalised chosen") + _integers("vocabulary")
