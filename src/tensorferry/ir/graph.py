"""Values, nodes and graphs. A node is one call of a torch or runtime function, with arguments by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from tensorferry.ir.dims import Claim, Dims, Shape, agree, best, named, numbers
from tensorferry.ir.training import Omission, WeightRule
from tensorferry.ir.traits import Traits

# What a value holds when it is no torch tensor.
STRING = "string"  # a NumPy object array of bytes
INT = "int"  # a Python int or bool: a size, or arithmetic on sizes
LIST = "variant"  # a list of tensors
OPTIONAL = "optional"  # None, or else a tensor or a list of them
PYTHON = "python"  # any other Python object

FIXED = "fixed"  # in place of a momentum: batch norms keep their statistics

_SEQUENCES = (list, tuple)  # `list | tuple` would be built anew in the hottest loops

DType = torch.dtype | str
Target = Callable[..., Any]


def dtype_text(dtype: DType | None) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class ModelAttribute:
    """An argument that follows `model.to()`."""

    name: str


DEVICE: Any = ModelAttribute("device")
# torch.float32 as an argument means the first too. These two are for casts that only matter in a model of 16 bits.
MODEL_DTYPE: Any = ModelAttribute("dtype")
EXACT_DTYPE: Any = ModelAttribute("exact_dtype")


class Origin(NamedTuple):
    """A node of the original model. `scope` is the layer that it belongs to, outermost first."""

    node: str
    op: str
    scope: tuple[str, ...] = ()


class Source(NamedTuple):
    """A tensor of the original model. It equals our value, after `permute` if there is one."""

    tensor: str
    permute: tuple[int, ...] | None = None


class LayoutStep(NamedTuple):
    action: str  # "permute", "reshape", or "take": these entries of the first axis
    dims: tuple[int, ...]


class NormTraining(NamedTuple):
    """What a file records of how a batch norm trains."""

    momentum: float | None = None  # torch's
    trains: bool | None = None  # whether training uses the batch's statistics, unless the norm is frozen
    is_frozen: bool = False
    keeps_statistics: bool = False  # frozen in an old Keras: it uses the batch's statistics, but stores none
    obstacle: str | None = None  # why torch's layer would not train alike


@dataclass(eq=False)
class Weight:
    """A variable or constant that the model stores. `read` gives it in its original layout."""

    name: str
    path: tuple[str, ...]
    read: Callable[[], Any]
    is_variable: bool = False
    trainable: bool | None = None  # None for a constant that nobody has decided on
    # A learned weight is a parameter even while it is frozen. Statistics and state are not, whatever the user chose.
    is_learned: bool | None = None
    is_frozen_in_file: bool = False
    chosen: bool | None = None  # whether the user's patterns make it train
    is_exact: bool = False  # stays float32 in a model of 16 bits
    checkpoint_key: str | None = None
    region: tuple[slice, ...] = ()  # its part of that entry, if it is partitioned
    norm: NormTraining | None = None  # for a moving mean
    regularizer: WeightRule | None = None
    constraint: WeightRule | None = None
    layout: tuple[LayoutStep, ...] = ()
    owner: Layer | None = None

    @property
    def is_parameter(self) -> bool:
        return bool(self.trainable or self.is_learned)

    def in_layer(self, layer: Layer | None, layout: tuple[LayoutStep, ...], *, learns: bool) -> Weight:
        """The layer's own copy. `learns` is whether a constant in this place is a learned weight."""
        if self.trainable is not None:
            return replace(self, layout=layout, owner=layer)
        trainable = learns and self.chosen is not False
        return replace(self, layout=layout, owner=layer, is_learned=learns, trainable=trainable)


@dataclass(eq=False)
class Layer:
    """An `nn.Module` that a pass recovered. It is the target of the nodes that call it."""

    kind: Target
    path: tuple[str, ...]
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Value] = field(default_factory=dict)
    # Runtime functions that take the module once it is built, such as `track_biased_variance`.
    adjustments: list[Target] = field(default_factory=list)
    has_effect: bool = False  # it is called for what it keeps or changes, and returns nothing

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a layer runs only in emitted source")


@dataclass(frozen=True)
class UserFunction:
    """The target of a user's rule. No pass takes it for the function inside, even if that is one of torch's."""

    function: Target
    traits: Traits

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Use(NamedTuple):
    """A place in a node's inputs, or in a graph's outputs."""

    user: Node | Graph
    position: int


class Value:
    """A graph input, a weight, or a node's result.

    `dims`, `rank`, `shape` and `sizes` are facts, and only `learn` changes them. `hint` is no fact: code that
    depends on it must be right at every size.
    """

    # Passes over a large graph mostly wait for memory.
    __slots__ = (
        "constant", "dims", "dtype", "examples", "name", "node", "rank", "replaced_by", "seen", "shape", "sizes",
        "sources", "uses", "weight",
    )  # fmt: skip

    def __init__(
        self,
        dtype: DType | None = None,
        dims: Claim | None = None,
        *,
        hint: Shape | None = None,
        examples: tuple[Any, Any] | None = None,
        weight: Weight | None = None,
        sources: Sequence[Source] = (),
    ) -> None:
        self.dtype = dtype
        self.dims: Dims | None = None
        self.rank: int | None = None
        self.shape: Shape | None = None  # the dims, with None for each symbol
        self.sizes: tuple[int, ...] | None = None  # the dims, if all are numbers
        if dims is not None:
            self._set_dims(dims)
        self.seen = hint  # on stand-ins, or in a note of the file's; even its length may be wrong
        self.examples = examples  # its stand-ins
        self.weight = weight
        self.sources = list(sources)
        self.node: Node | None = None
        self.constant: Any = None  # a tensor or string array, if known at conversion time
        self.name: str | None = None  # a good name for its variable
        self.uses: set[Use] = set()
        self.replaced_by: Value | None = None

    @property
    def hint(self) -> Shape | None:
        """The shape, with likely sizes for the symbols that have one."""
        shape = self.shape
        if shape is None or self.seen is None or self.seen == shape or len(self.seen) != len(shape):
            return shape
        return tuple(seen if size is None else size for size, seen in zip(shape, self.seen, strict=True))

    def learn(self, claim: Claim | None) -> bool:
        """Add to the dims what is also true, and tell whether that gave a rank or a number."""
        own, before = self.dims, self.shape
        if claim is None or tuple(claim) in (own, before) or not (own is None or agree(own, claim)):
            return False
        if own is not None:
            # Its users may have passed its symbols on. Until it has any, those of the claim tell more.
            claim = list(map(best, zip(own, claim, strict=True) if self.uses else zip(claim, own, strict=True)))
        self._set_dims(claim)
        if self.shape == before:
            return False
        if not all(agree(claim, x.shape) for x in self.examples or () if isinstance(x, torch.Tensor)):
            self.examples = self.seen = None
        return True

    def _set_dims(self, claim: Claim) -> None:
        self.dims, self.rank, self.shape = named(claim), len(claim), numbers(claim)
        self.sizes = None if None in self.shape else cast(tuple[int, ...], self.shape)

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point

    @property
    def is_inexact(self) -> bool:
        return self.is_float or (isinstance(self.dtype, torch.dtype) and self.dtype.is_complex)

    def made_by(self, *targets: Target) -> Node | None:
        return self.node if self.node is not None and self.node.target in targets else None

    def current(self) -> Value:
        """What the rewriter has put in its place, for a pass that noted it earlier."""
        value = self
        while value.replaced_by is not None:
            value = value.replaced_by
        return value

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {self.shape})"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    target: Target
    args: dict[str, Any]  # literals and values, in any nesting of lists, tuples and slices
    outputs: list[Value]
    traits: Traits
    origins: tuple[Origin, ...] = ()
    turn: int = 0  # its place in the imported graph, or that of the node that it came from
    unpack: bool = False  # the call returns a sequence, one item an output
    bodies: tuple[Graph, ...] = ()
    removed: bool = False
    is_stale: bool = False  # an input was replaced, so it may have a simpler spelling

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def inputs(self) -> list[Value]:
        return values_in(self.args.values())

    def has_effect(self) -> bool:
        return self.traits.effect or any(inner.has_effect() for body in self.bodies for inner in body.nodes)

    def keeps_order(self) -> bool:
        return self.traits.keeps_order or any(inner.keeps_order() for body in self.bodies for inner in body.nodes)

    def __str__(self) -> str:
        return f"node {self.origins[-1].node!r} ({self.origins[-1].op})" if self.origins else repr(self)

    def __repr__(self) -> str:
        return f"Node({getattr(self.target, '__name__', self.target)}, {self.args})"


@dataclass(eq=False)
class Graph:
    """Nodes in the order in which they run. A body may use the values of the graphs around it."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    block: Node | None = None  # the branch or loop whose body it is

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def is_frozen(self) -> bool:
        return not any(value.weight and value.weight.is_variable for value in self.weights())

    def weights(self) -> list[Value]:
        """The stored values that the graph uses, in order of first use."""
        found: list[Value] = []
        for node in self.walk():
            for layer in layers_of(node):
                found += layer.weights.values()
            found += node.inputs()
            for body in node.bodies:
                found += body.outputs
        return [value for value in dict.fromkeys(found + self.outputs) if value.weight is not None]


class Port(NamedTuple):
    """An input or output of the model: its public name, the original tensor, and what the model declares of it."""

    name: str
    tensor: str
    dtype: DType | None
    shape: Shape | None
    containers: tuple[str, ...] = ()  # what its tensors come in: "optional", "sequence" or "map", outermost first
    narrow: str | None = None  # a type narrower than a byte, such as "int4", which `dtype` only holds
    is_exact: bool = False  # stays float32 in a model of 16 bits
    quantization: tuple[float, int] | None = None  # the scale and the zero point of the original's integers
    permute: tuple[int, ...] | None = None  # makes this tensor of the original's. `shape` is the result's.


class FixedBatch(NamedTuple):
    """A node that has a batch size built in, although the inputs leave it free."""

    node: str
    size: int


@dataclass(eq=False)
class Program:
    """A whole model. `notes` tell the user what the conversion assumed."""

    graph: Graph
    inputs: list[Port]
    outputs: list[Port]
    source: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    fixed_batch: FixedBatch | None = None
    # If not, its permutes are the author's own, and read best where they are.
    is_channels_last: bool = True
    channels_first: bool = False  # the user wants its images in torch's layout
    optimized: bool = False  # for inference only
    norm_momentum: float | str | None = None  # the user's choice: a Keras momentum, or FIXED
    checkpoint: Path | None = None  # the file that holds its variables
    training_refusal: str | None = None  # what `train()` raises
    omissions: list[Omission] = field(default_factory=list)
    method_refusals: dict[str, str] = field(default_factory=dict)  # what the model's other training methods raise

    def refuse_training(self, reason: str) -> None:
        self.training_refusal = f"{self.training_refusal} {reason}" if self.training_refusal else reason
        self.notes.append(reason)


def apply_layout(tensor: torch.Tensor, steps: Sequence[LayoutStep]) -> torch.Tensor:
    for action, dims in steps:
        tensor = tensor[list(dims)] if action == "take" else getattr(tensor, action)(dims)
    return tensor


def uses_in(user: Node | Graph) -> Iterator[tuple[Value, Use]]:
    values = user.outputs if isinstance(user, Graph) else user.inputs()
    return ((value, Use(user, position)) for position, value in enumerate(values))


def link(user: Node | Graph) -> None:
    for value, use in uses_in(user):
        value.uses.add(use)


def layers_of(node: Node) -> list[Layer]:
    return [item for item in (node.target, *node.args.values()) if isinstance(item, Layer)]


def values_in(items: Any) -> list[Value]:
    """The values among some arguments, however nested."""
    found = []
    for item in items:
        if isinstance(item, Value):
            found.append(item)
        elif isinstance(item, _SEQUENCES):
            found += values_in(item)
        elif isinstance(item, slice):
            found += values_in((item.start, item.stop, item.step))
    return found


def map_leaves(item: Any, change: Callable[[Any], Any]) -> Any:
    """Copy nested arguments, with `change` applied to everything that is no container."""
    if isinstance(item, dict):
        return {name: map_leaves(part, change) for name, part in item.items()}
    if isinstance(item, list):
        return [map_leaves(part, change) for part in item]
    if isinstance(item, tuple):
        return tuple(map_leaves(part, change) for part in item)
    if isinstance(item, slice):
        return slice(*(map_leaves(part, change) for part in (item.start, item.stop, item.step)))
    return change(item)


def is_literal(item: Any) -> bool:
    return not values_in([item])


def hashable(item: Any, describe: Callable[[Value], Any] = lambda value: value) -> Any:
    """A dictionary key for nested arguments, which tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    if isinstance(item, Value):
        return describe(item)
    if isinstance(item, dict):
        return tuple((name, hashable(part, describe)) for name, part in item.items())
    if isinstance(item, _SEQUENCES):
        return (type(item), *(hashable(part, describe) for part in item))
    if isinstance(item, slice):
        return (slice, *(hashable(part, describe) for part in (item.start, item.stop, item.step)))
    return item if isinstance(item, Layer) else repr(item)
