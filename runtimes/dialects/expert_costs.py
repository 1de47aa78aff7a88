"""What a mixture of experts costs in TensorRT, in words."""

from collections.abc import Mapping
from typing import Any

from edgekit.runtimes.dialects.forms import ALL_ABILITIES, Abilities, gathering_rows, router_forms, tensorrt_form
from edgekit.runtimes.dialects.interface import MAX_ROWS
from edgekit.runtimes.dialects.mixtures import summed_forms
from edgekit.runtimes.ir.elements import FP16, Element
from edgekit.runtimes.ir.graph import Graph
from edgekit.runtimes.option_checks import format_size


def tensorrt_expert_costs(
    graph: Graph, weights: Mapping[str, Any], abilities: Abilities = ALL_ABILITIES, floats: Element = FP16
) -> str:
    """Empty for a graph without experts. The weights need only have a shape and a format."""
    if not (routed := graph.expert_matrices):
        return ""
    forms = {name: tensorrt_form(weights[name], floats, abilities) for name in graph.matrices}
    forms |= router_forms(graph) | summed_forms(graph, weights, floats, abilities)
    sizes = {name: form.count_bytes(weights[name]) for name, form in forms.items()}

    def read(rows: int) -> str:
        """Counts an expert once for each row that gathers it."""
        total = float(sum(size for name, size in sizes.items() if name not in routed))
        for name, experts in routed.items():
            cut = gathering_rows(experts, forms[name]) or rows
            total += sizes[name] * (min(rows, cut) * experts.active_share + (rows > cut))
        return format_size(int(total))

    cut = min(gathering_rows(experts, forms[name]) or MAX_ROWS for name, experts in routed.items())
    how = f"up to row {cut} of a step each reads its own experts, and later ones are multiplied by all"
    return (
        f"In TensorRT the matrices take {format_size(sum(sizes.values()))}. A token is predicted to read {read(1)} of "
        f"them, and a prefill chunk of {MAX_ROWS} rows {read(MAX_ROWS)}: "
        f"{how if cut < MAX_ROWS else 'each row reads its own experts'}."
    )
