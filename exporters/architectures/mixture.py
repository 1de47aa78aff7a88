"""A mixture of experts, in the place of a layer's MLP."""

from dataclasses import dataclass

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.graph_builder import GraphBuilder
from edgekit.exporters.sources.config import Config
from edgekit.runtimes.ir.operations.experts import MOST_CHOSEN, MOST_EXPERTS


@dataclass(frozen=True)
class Router:
    name: str
    """Of its matrix's module. Like all names here, it follows the layer's."""
    experts: int
    chosen: int
    has_bias: bool = False
    is_sigmoid: bool = False
    choice_bias: str = ""
    """The tensor that a sigmoid router adds to its scores to choose, if any."""
    normalizes: bool = True
    epsilon: float = 0.0
    gain: float = 1.0
    gains: str = ""
    """The tensor with a gain for each expert, in place of that."""
    groups: int = 1
    chosen_groups: int = 1

    def __post_init__(self) -> None:
        if self.experts > MOST_EXPERTS or self.chosen > min(self.experts, MOST_CHOSEN):
            raise CheckpointError(
                f"The model chooses {self.chosen} of {self.experts} experts. "
                f"It may have up to {MOST_EXPERTS}, and choose up to {MOST_CHOSEN} of them."
            )
        size, rest = divmod(self.experts, self.groups)
        if self.chosen_groups < self.groups and (rest or size < 2 or self.chosen_groups * size < self.chosen):
            raise CheckpointError(
                f"{self.chosen} of {self.experts} experts cannot be chosen from {self.chosen_groups} of "
                f"{self.groups} equal groups."
            )

    def build(self, net: GraphBuilder, x: str, layer: str) -> str:
        logits = net.linear(x, f"{layer}.{self.name}", self.experts, self.has_bias)

        def vector(name: str, otherwise: float) -> str:
            return net.weight(f"{layer}.{name}", self.experts) if name else net.filled(otherwise, self.experts)

        settings = {"count": self.chosen, "normalizes": int(self.normalizes), "epsilon": self.epsilon}
        if not self.is_sigmoid:
            return net.call("SoftmaxRouter", logits, vector(self.gains, self.gain), **settings)
        bias = vector(self.choice_bias, 0.0)
        if self.chosen_groups < self.groups:
            bias = net.call("BestGroupsBias", logits, bias, groups=self.groups, count=self.chosen_groups)
        return net.call("SigmoidRouter", logits, bias, vector(self.gains, self.gain), **settings)


@dataclass(frozen=True)
class Mixture:
    router: Router
    name: str
    """Of the experts' module."""
    width: int
    """An expert's channels."""
    has_bias: bool = False
    clamp: tuple[float, float] | None = None
    """The alpha and the limit of ClampedSwiglu, in place of the layer's activation."""
    shared: str = ""
    """The module of the expert that every token takes, if any. It is the layer's MLP."""
    shared_gate: str = ""
    latent: int = 0
    """The narrower width in which Nemotron's experts work, if they do."""
    has_own_norms: bool = False
    """As in Gemma 4: the router, the experts and the shared expert each have their own."""

    def routed(self, net: GraphBuilder, x: str, routes: str, layer: str, activation: str, is_gated: bool) -> str:
        """The weighted sum of the chosen experts' outputs."""

        def product(x: str, name: str, outputs: int, inputs: int) -> str:
            return net.expert_linear(x, f"{layer}.{self.name}.{name}_proj", routes, outputs, inputs, self.has_bias)

        *gate, up = (product(x, name, self.width, net.width(x)) for name in ["gate"] * is_gated + ["up"])
        if self.clamp:
            y = net.call("ClampedSwiglu", *gate, up, alpha=self.clamp[0], limit=self.clamp[1])
        else:
            y = net.gate(up, gate[0], activation) if gate else net.call(activation, up)
        return net.call("ExpertSum", product(y, "down", net.width(x), self.width), routes, count=self.router.chosen)


def expert_count(config: Config, key: str, default: int) -> int:
    """transformers reads num_local_experts as another name for a family's own key."""
    return config.integer(key, config.integer("num_local_experts", default, least=0), least=0)
