"""Changes a bundle at random, hashes and all, and runs it. As a program, it takes the kernels to use."""

import json
import random
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy

import edgekit
from edgekit.cli.inspect import inspect
from edgekit.profiles.files import FileRecord
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.backends.cpu import library
from edgekit.runtimes.bundle import Bundle

NUMBERS = [-(2**63), -1, 0, 1, 2, 3, 8, 15, 16, 17, 32, 48, 64, 128, 263, 2**20, 2**31, 2**32 + 16, 2**63 - 1]
ODDITIES = [
    *NUMBERS,
    None,
    True,
    0.5,
    float("nan"),
    "",
    "..",
    "/etc/hostname",
    "\0",
    "\ud800",
    [],
    [[]],
    [None],
    {},
    {"a": {}},
]
FUNCTIONS = ["Add", "Norm", "Gelu", "Softcap", "Rotary", "Spread", "Linear", "Embed", "Concatenate", "GatherRows"]


def rewrite(folder, name, content):
    (folder / name).write_bytes(content)
    manifest = json.loads((folder / "edgekit.json").read_text())
    manifest["files"][name] = vars(FileRecord.of(folder / name))
    (folder / "edgekit.json").write_text(json.dumps(manifest))


def change_manifest(folder, draw):
    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key]) if key != "files" or draw.random() < 0.2 else ()

    manifest = json.loads((folder / "edgekit.json").read_text())
    holder, key = draw.choice(list(places(manifest)))
    if draw.random() < 0.2:
        del holder[key]
    else:
        holder[key] = draw.choice(ODDITIES)
    (folder / "edgekit.json").write_text(json.dumps(manifest))


def change_table(folder, draw):
    path = draw.choice(sorted(folder.glob("*.safetensors")))
    arrays = safetensors.numpy.load_file(path)
    array = arrays[name := draw.choice(sorted(arrays))]
    changes = [array[:0], array.ravel(), array[None], array[:1], array * 0 - 1, array * 0.5, array > 0, array * np.nan]
    arrays[name] = draw.choice([*changes, np.full(array.shape, 2**40), np.array(1)])
    rewrite(folder, path.name, safetensors.numpy.save({key: each.copy() for key, each in arrays.items()}))


def change_graph(folder, draw):
    path = draw.choice(sorted(folder.glob("*.onnx")))
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    for _ in range(draw.randint(1, 3)):
        node, tensor = draw.choice(graph.node), draw.choice(graph.initializer)
        names = [name for each in graph.node for name in (*each.input, *each.output)]
        port = draw.choice([*graph.input, *graph.output]).type.tensor_type
        match draw.randrange(10):
            case 0 | 1 if node.input:
                node.input[draw.randrange(len(node.input))] = draw.choice(names)
            case 2:
                node.op_type = draw.choice(FUNCTIONS)
            case 3 if node.attribute:
                attribute = draw.choice(node.attribute)
                attribute.type, attribute.i, attribute.f = draw.choice([1, 2]), *draw.choices(NUMBERS, k=2)
            case 4 if tensor.dims:
                tensor.dims[draw.randrange(len(tensor.dims))] = draw.choice(NUMBERS)
            case 5:
                tensor.external_data[1].value = str(draw.choice(NUMBERS))
            case 6:
                draw.choice(port.shape.dim).dim_value = draw.choice(NUMBERS)
            case 7:
                tensor.data_type = draw.choice([1, 2, 10])
            case 8:
                port.elem_type = draw.choice([1, 2, 10])
            case _:
                del draw.choice([graph.node, graph.output, graph.input, node.input, tensor.dims])[-1:]
    rewrite(folder, path.name, model.SerializeToString())


def use_as_a_user(folder):
    inspect(str(folder))
    with edgekit.load(folder, backend="cpu", context=64, threads=1) as model:
        model.generate("Hello", max_tokens=6, temperature=0.5, seed=1)


def run_every_graph(folder):
    """Without the check against the reference, which would keep most changes from the kernels."""
    with closing(open_backend("cpu", bundle := Bundle(folder), BackendOptions(64, 1))) as backend:
        for name, graph in bundle.graphs.items():
            states, sequence = (
                backend.new_states(8, max(graph.input_width, graph.output_width, 1)),
                backend.new_sequence(name),
            )
            segment = Segment(sequence, [0] * 3, [-1, 0, 0], [0, 2] * bool(graph.vocabulary))
            backend.run(name, [segment._replace(reads=(states, [0, 1, 2]), writes=(states, 4))])
            sequence.keep([0, 2])


def fuzz(bundle, change, use, seeds):
    """Counts the outcomes. Any other error gets through, with its seed."""
    outcomes = Counter()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as work:
            change(folder := shutil.copytree(bundle, Path(work) / "bundle"), random.Random(seed))
            try:
                use(folder)
                outcomes["ran"] += 1
            except edgekit.EdgekitError:
                outcomes["refused"] += 1
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
    return outcomes


if __name__ == "__main__":
    kernels, count, *bundles = sys.argv[1:]
    library.library_path = lambda: Path(kernels)
    print(
        json.dumps(
            sum((fuzz(bundle, change_graph, run_every_graph, range(int(count))) for bundle in bundles), Counter())
        )
    )
