"""The constants and argument structs of kernels/cuda, read from its sources."""

from typing import Any

from edgekit.runtimes.backends.kernel_headers import KERNELS, Declarations

_CUDA = Declarations(*(KERNELS / "cuda").glob("*.cu*"))

CHUNK, OPERAND_ROWS, STRIP = map(_CUDA.constant, ("CHUNK", "OPERAND_ROWS", "STRIP"))
CACHE_BLOCK, MAX_MOVES, MAX_SELECTED = map(_CUDA.constant, ("CACHE_BLOCK", "MAX_MOVES", "MAX_SELECTED"))
COLUMNS, RECURRENT_THREADS, WIDEST_KEY = map(_CUDA.constant, ("COLUMNS", "RECURRENT_THREADS", "WIDEST_KEY"))
MOST_FOLLOWERS, SLICE_TILES = map(_CUDA.constant, ("MOST_FOLLOWERS", "SLICE_TILES"))
SLAB, TASK_SLOTS = map(_CUDA.constant, ("SLAB", "TASK_SLOTS"))
STORE, GATE, PLACE_HEADS, RESCORE = _CUDA.enum("Epilogue").values()

AttentionArguments: Any = _CUDA.struct("AttentionArguments")
BestTilesArguments: Any = _CUDA.struct("BestTilesArguments")
ConvolutionArguments: Any = _CUDA.struct("ConvolutionArguments")
DrawArguments: Any = _CUDA.struct("Draw")
EmbedArguments: Any = _CUDA.struct("EmbedArguments")
Follower: Any = _CUDA.struct("Follower")
HeadSource: Any = _CUDA.struct("HeadSource")
Heads: Any = _CUDA.struct("Heads")
KeepArguments: Any = _CUDA.struct("KeepArguments")
MatmulArguments: Any = _CUDA.struct("MatmulArguments")
Matrix: Any = _CUDA.struct("Matrix")
Output: Any = _CUDA.struct("Output")
PackArguments: Any = _CUDA.struct("PackArguments")
PackedItems: Any = _CUDA.struct("PackedItems")
PlaceArguments: Any = _CUDA.struct("PlaceArguments")
RankArguments: Any = _CUDA.struct("RankArguments")
ReadArguments: Any = _CUDA.struct("ReadArguments")
Region: Any = _CUDA.struct("Region")
Results: Any = _CUDA.struct("Results")
RouterArguments: Any = _CUDA.struct("RouterArguments")
RowArguments: Any = _CUDA.struct("RowArguments")
SampleArguments: Any = _CUDA.struct("SampleArguments")
ScanArguments: Any = _CUDA.struct("ScanArguments")
Source: Any = _CUDA.struct("Source")
StatePlace: Any = _CUDA.struct("StatePlace")
StepHeader: Any = _CUDA.struct("Step")
StepRow: Any = _CUDA.struct("Row")
Task: Any = _CUDA.struct("Task")
TrailingNorm: Any = _CUDA.struct("TrailingNorm")
