"""Suggest names for classes, members and flags. They may be any text: `emit` makes identifiers of them."""

import re
from collections import Counter
from collections.abc import Iterable

from torch import nn

from tensorferry.ir.graph import Layer, Node, Value, layers_of
from tensorferry.passes.structure.kinds import Kind, function_name, is_depthwise, kind_of, layer_name
from tensorferry.passes.structure.modules import Container, Definition, Instance, Member, Part, parts_used_by
from tensorferry.passes.structure.scopes import common_start, scope_of, stem_of, words_of

# Keras calls a layer after its class, at a length that nobody would type.
_SHORTER = {
    "batch_normalization": "bn",
    "layer_normalization": "norm",
    "group_normalization": "norm",
    "multi_head_attention": "attention",
    **{f"{kind}conv{rank}d": f"{kind}conv" for kind in ("", "depthwise_", "separable_") for rank in (1, 2, 3)},
}
_SAYS_NOTHING = re.compile(r"(?i)((depthwise_?)?conv(\dd)?|dense|model|functional|sequential|keras_layer)[_\d]*")
_SQUEEZES = {"mean", "mean_of_pixels", "adaptive_avg_pool2d", "avg_pool2d"}
_LARGEST_BLOCK = 100  # nodes
_LONGEST_CHAIN = 4  # of nodes that name their class, as `ConvBnRelu` does


def name_members(definition: Definition) -> None:
    readers = {value: node for node in reversed(list(definition.body.walk())) for value in node.inputs()}
    unnumbered: dict[str, list[Member]] = {}
    for member in definition.members:
        names = _own_names(member, definition, readers)
        name, plain = _agreed(names), _plain_name(member.part)
        numbered = None if definition.is_model else re.fullmatch(r"(\d+)(?:_(.*))?", name)
        if name and not numbered:
            member.name = plain if name.lower() == plain else name
        elif _is_shortcut(member, definition):
            member.name = "shortcut"
        elif numbered:
            member.name = _numbered(numbered[2] or plain, numbered[1])
        else:
            stem = _agreed(map(stem_of, names))
            stem = stem if stem[:1].isalpha() and stem != "dense" else _result_name(member, definition) or stem
            member.name = _SHORTER.get(stem, stem) if stem[:1].isalpha() else plain
            unnumbered.setdefault(member.name, []).append(member)
    stages = [member for member in definition.members if member.name == "blocks"]
    for members in [*unnumbered.values(), stages]:
        for number, member in enumerate(members if len(members) > 1 else (), 1):
            member.name = _numbered("stage" if members is stages else member.name, str(number))
    always = {stem_of(member.name) for member in definition.members if not member.flag}
    for member in reversed(definition.members):
        if member.flag:
            member.flag.role = member.name if stem_of(member.name) in always else stem_of(member.name)


def _own_names(member: Member, definition: Definition, readers: dict[Value, Node]) -> list[str]:
    """What the original calls it in each instance. A constant without a name is called after its first reader."""
    first, *others = definition.instances
    if isinstance(part := member.part, Value) and part.weight and not part.weight.path:
        scope = words_of(scope_of(readers[part])) if part in readers and not others else ()
        return ["_".join((*_after(scope, first.inner_words), "constant"))]
    return [_own_name(block.parts[member], block) for block in definition.instances if member in block.parts]


def name_class(definition: Definition, names: list[str]) -> None:
    """`names` are those of its instances, in their parents."""
    nodes = [node for node in definition.body.nodes if node not in definition.flags]
    kinds = [kind_of(node) for node in definition.body.nodes]
    inner = [node.target.definition for node in nodes if isinstance(node.target, Instance)]
    stem = _agreed(map(stem_of, names), share=0.7)
    stem = "" if _SAYS_NOTHING.fullmatch(stem) else stem
    fused = sum("activation" in layer.options for node in nodes for layer in layers_of(node))
    is_chain = len(nodes) + fused <= _LONGEST_CHAIN and set(kinds) <= {Kind.TRANSFORM, Kind.NORM, Kind.ACTIVATION}
    if is_chain and (not stem or kinds.count(Kind.TRANSFORM) == 1):
        stem = "_".join(layer_name(n.target) if isinstance(n.target, Layer) else function_name(n) for n in nodes)
        stem = stem.replace("conv_conv", "separable_conv") if is_depthwise(nodes[0]) else stem
    elif len(stem) > 2 and stem[0].isalpha():
        stem = stem if stem in names else re.sub(r"(?<!s)s$", "", stem)  # each of `layers.0` to `layers.5`
        stem += "_attention" * (Kind.ATTENTION in kinds and not re.search("att(n|ention)|layer|block", stem.lower()))
    elif Kind.ATTENTION in kinds or any(other.name.endswith("Attention") for other in inner):
        stem = "attention" if Kind.ATTENTION in kinds and Kind.ACTIVATION not in kinds else "transformer_block"
    elif kinds[-1] is Kind.PRODUCT and _SQUEEZES & set(map(function_name, nodes)):
        stem = "squeeze_excite"
    else:
        stem = "residual_block" if Kind.SUM in kinds else "block"
    definition.name = "".join(word[:1].upper() + word[1:] for word in re.split("[-_. ]", stem))
    definition.name += "Block" * hasattr(nn, definition.name)


def own_names(root: Instance) -> dict[Instance, str]:
    """What the original calls each block, within the block around it."""
    names = {}
    pending = [root]
    for parent in pending:  # grows meanwhile
        for node in parent.body.walk():
            container = node.target if isinstance(node.target, Container) else None
            blocks = container.blocks if container else [node.target] if isinstance(node.target, Instance) else []
            for block in blocks:
                names[block] = "_".join(_after(_after_container(block, container), parent.inner_words))
            pending += blocks
    return names


def _after_container(block: Instance, container: Container | None) -> tuple[str, ...]:
    is_within = container is not None and block.words[: len(container.words)] == container.words
    return block.words[len(container.words) :] if container and is_within else block.words


def _own_name(part: Part, block: Instance) -> str:
    if isinstance(part, Instance) and not part.words and part.group.is_unit:
        return _own_name(next(iter(part.parts.values())), block)
    if isinstance(part, Layer) and block.group.is_unit:
        return ""
    if isinstance(part, Instance | Container):
        return "_".join(_after(part.words, block.inner_words))
    path = part.path if isinstance(part, Layer) else part.weight.path if part.weight else ()
    return "_".join(_after(words_of(path), block.inner_words))


def _after(words: tuple[str, ...], start: tuple[str, ...]) -> tuple[str, ...]:
    return words[len(common_start([words, start])) :]


def _numbered(name: str, number: str) -> str:
    return name + "_" * name[-1:].isdigit() + number


def _agreed(names: Iterable[str], share: float = 0.5) -> str:
    """The name that most have, or none."""
    counts = Counter(names)
    name, count = counts.most_common(1)[0]
    return name if count > share * counts.total() else ""


def _plain_name(part: Part) -> str:
    if isinstance(part, Layer):
        return layer_name(part)
    if isinstance(part, Instance):
        first = next(iter(part.parts.values()), None)
        if isinstance(first, Layer) and part.definition.name.lower().startswith(layer_name(first)):
            return layer_name(first)
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part.definition.name).lower()
    return "weight" if isinstance(part, Value) else "blocks"


def _nodes_if_small(definition: Definition) -> list[Node]:
    """Only in a small block does a layer have a part that names it."""
    return [] if definition.is_model or len(definition.body.nodes) > _LARGEST_BLOCK else definition.body.nodes


def _result_name(member: Member, definition: Definition) -> str:
    """That of the variable which its result is reshaped into, such as `query`."""
    value = None
    for node in _nodes_if_small(definition):
        if node.target is member.part or (node.traits.moves and value in node.inputs()):
            value = next(iter(node.outputs), None)
    return (value and value.name) or ""


def _is_shortcut(member: Member, definition: Definition) -> bool:
    """Whether it is the one layer between a block's input and the sum with a longer path."""
    body = definition.body
    for node in _nodes_if_small(definition):
        if kind_of(node) is Kind.SUM and (call := node.inputs()[-1].node) and call.target is member.part:
            value = next(iter(call.inputs()), call.output)
            while value.node and len(value.node.inputs()) == 1 and not parts_used_by(value.node):
                value = value.node.inputs()[0]
            return value in body.inputs[:1] and sum(call.output in each.inputs() for each in body.nodes) == 1
    return False
