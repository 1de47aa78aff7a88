"""The registry of operations. A new one is an entry in one of these files, and a kernel for each native backend."""

import re
from collections.abc import Iterable

from edgekit.runtimes.ir.operations import attention, experts, matrices, recurrent, rowwise, vision
from edgekit.runtimes.ir.operations.definition import Operation
from edgekit.runtimes.ir.operations.quantized_bodies import FUNCTIONS, quantized_body

DOMAIN = "edgekit"
"""In ONNX, where each operation is a function."""
_BEFORE_A_BODY = re.compile(r"^ *(?=\w+ (?:<.*> )?\(.*\) =>)", re.MULTILINE)

OPERATIONS = {
    entry.name: entry
    for module in (matrices, rowwise, attention, recurrent, experts, vision)
    for entry in vars(module).values()
    if isinstance(entry, Operation)
}
SELF_ATTENTIONS = (attention.attention.name, attention.sink_attention.name, vision.picture_attention.name)


def bodies_for(version: int, called: Iterable[str]) -> str:
    """The portable bodies among which are all that a graph with these functions needs."""
    return function_bodies(version, [*OPERATIONS, *sorted(FUNCTIONS.keys() & called)])


def function_bodies(version: int, names: Iterable[str] = OPERATIONS) -> str:
    """These operations' or FUNCTIONS' portable bodies in ONNX's text form, as a model without a graph."""
    opsets = '"" : 21, "com.microsoft" : 1'
    text = f'<ir_version: 10, opset_import: [{opsets}, "{DOMAIN}" : {version}]> library () => () {{}}\n'
    sources = (quantized_body(name) if name in FUNCTIONS else OPERATIONS[name].onnx for name in names)
    for body in (body for source in sources for body in _BEFORE_A_BODY.split(source)[1:]):
        own = opsets if "com.microsoft" in body else opsets.partition(",")[0]
        text += f'<domain: "{DOMAIN}", opset_import: [{own}]> {body}\n'
    return text
