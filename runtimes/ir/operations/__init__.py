"""The registry of operations. A new one is an entry in one of these files, and a kernel for each native backend."""

import functools
import re
from collections.abc import Collection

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


def bodies_for(version: int, called: Collection[str]) -> str:
    """The portable bodies of these functions in ONNX's text form, as a model without a graph."""
    opsets = '"" : 21, "com.microsoft" : 1'
    text = f'<ir_version: 10, opset_import: [{opsets}, "{DOMAIN}" : {version}]> library () => () {{}}\n'
    sources = [*(entry.onnx for entry in OPERATIONS.values()), *map(quantized_body, sorted(FUNCTIONS.keys() & called))]
    for name, body in (each for source in sources for each in _named_bodies(source)):
        if name in called:
            own = opsets if "com.microsoft" in body else opsets.partition(",")[0]
            text += f'<domain: "{DOMAIN}", opset_import: [{own}]> {body}\n'
    return text


@functools.cache
def _named_bodies(source: str) -> list[tuple[str, str]]:
    """An operation may have several, such as one for quantized weights."""
    return [(body.partition(" ")[0], body) for body in _BEFORE_A_BODY.split(source)[1:]]
