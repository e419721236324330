"""Pair slots with source layers: as the mapping says, then by name, then by shape, and last by order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from tensorferry.weights.names import match_names, prefixes
from tensorferry.weights.slots.listing import BARE, layer_hint
from tensorferry.weights.slots.plans import Fit, MisfitError, NearMissError, Plan, Slot
from tensorferry.weights.source.layers import Layer, Stored, comes_before, doubt_about_order, sort_layers

Basis = Literal["mapping", "name", "shape", "order", "guess"]


class Match(NamedTuple):
    layer: Layer
    plan: Plan
    basis: Basis


class Doubt(NamedTuple):
    slots: list[Slot]
    layers: list[Layer]
    reason: str


@dataclass
class Matching:
    layers: list[Layer]
    singles: list[Layer]
    """Each tensor on its own, for bare parameters."""
    may_stay: set[Slot]
    """Slots and layers that the caller named as not needing a partner. They give way where there are too many."""
    may_remain: set[Layer]
    matches: dict[Slot, Match] = field(default_factory=dict)
    misfits: dict[Slot, str] = field(default_factory=dict)
    doubts: list[Doubt] = field(default_factory=list)
    taken: set[Stored] = field(default_factory=set)

    def accept(self, slot: Slot, match: Match) -> None:
        self.matches[slot] = match
        self.taken.update(match.layer.tensors.values())

    def is_free(self, layer: Layer) -> bool:
        return self.taken.isdisjoint(layer.tensors.values())

    def pool(self, slot: Slot) -> list[Layer]:
        return self.singles if slot.kind == BARE else self.layers


def match_slots(matching: Matching, slots: Sequence[Slot], layers: Sequence[Layer], within: str | None = None) -> None:
    """Find each slot's layer among `layers`. `within` is the submodule that a mapping sent to just these."""
    free = [layer for layer in layers if matching.is_free(layer)]
    paths = {slot: prefixes(slot.name.removeprefix(within or "").removeprefix("."), ".") for slot in slots}
    singles = set(matching.singles)
    options: dict[Slot, dict[Layer, Plan]] = {}
    named = set()
    needed = Counter(slot.name for slot in slots)
    for is_bare in (False, True):
        pool = [layer for layer in free if (layer in singles) == is_bare]
        namesakes = match_names((path for found in paths.values() for path in found), pool)
        for slot in (slot for slot in slots if (slot.kind == BARE) == is_bare):
            scopes = [namesakes.get(path) for path in paths[slot]]
            own = set(pool) if slot.name == within else scopes[0] if scopes else None
            # A namesake can be just the first of the layers that a stacked module needs.
            if own is not None and (slot.name == within or len(own) >= needed[slot.name]):
                named.add(slot)
                options[slot] = _named_options(matching, slot, [layer for layer in pool if layer in own])
            elif not (slot.is_optional and is_bare):
                around = [scope for scope in scopes[1:] if scope]
                options[slot] = _unnamed_options(matching, slot, pool, around)

    def turn(slot: Slot) -> int:
        return 0 if slot in named else 3 if slot.is_optional else 2 if slot.kind == BARE else 1

    by_order: list[list[Slot]] = []
    for current in range(4):
        pending = {slot: options[slot] for slot in slots if slot in options and turn(slot) == current}
        basis: Basis = "shape" if current else "name"
        by_order += _settle(matching, pending, "mapping" if within is not None and not current else basis)
    if by_order and (disorder := _disorder(matching, slots)):
        for group in by_order:
            matching.doubts.append(Doubt(group, [matching.matches[slot].layer for slot in group], disorder))
            for slot in group:
                matching.matches[slot] = matching.matches[slot]._replace(basis="guess")


def _fitting(slot: Slot, layers: Sequence[Layer]) -> tuple[dict[Layer, Plan], dict[Layer, MisfitError]]:
    plans, reasons = {}, {}
    for layer in layers:
        try:
            plans[layer] = slot.plan(layer)
        except MisfitError as misfit:
            reasons[layer] = misfit.with_traceback(None)
    return plans, reasons


def _named_options(matching: Matching, slot: Slot, layers: list[Layer]) -> dict[Layer, Plan]:
    plans, reasons = _fitting(slot, layers)
    if not plans:
        matching.misfits[slot] = "; ".join(f"{layer.name!r} does not fit: {reasons[layer]}" for layer in layers[:3])
    return _best_first(_hinted(slot, plans) or plans)


def _unnamed_options(matching: Matching, slot: Slot, pool: list[Layer], scopes: list[set[Layer]]) -> dict[Layer, Plan]:
    """`scopes` are the namesakes of the submodules around the slot, nearest first."""
    plans, reasons = _fitting(slot, pool)
    unsure = [layer for layer, plan in plans.items() if plan.fit is Fit.IF_NAMED]
    plans = _hinted(slot, {layer: plan for layer, plan in plans.items() if plan.fit is not Fit.IF_NAMED})
    if not plans and unsure:
        matching.misfits[slot] = f"{unsure[0].name!r} has the shape, but may be of another kind. If it is right, map it"
    elif not plans and (telling := [layer for layer, reason in reasons.items() if isinstance(reason, NearMissError)]):
        matching.misfits[slot] = f"{telling[0].name!r} does not fit: {reasons[telling[0]]}"
    for scope in scopes:
        if nearby := {layer: plan for layer, plan in plans.items() if layer in scope}:
            return _best_first(nearby)
    return _best_first(plans)


def _hinted(slot: Slot, plans: dict[Layer, Plan]) -> dict[Layer, Plan]:
    if slot.hint is None:
        return plans
    hints = {layer: layer_hint(slot, layer) for layer in plans}
    wanted = slot.hint if slot.hint in hints.values() and slot.hint != "plain" else None
    return {layer: plan for layer, plan in plans.items() if hints[layer] in (wanted, slot.hint)}


def _best_first(plans: dict[Layer, Plan]) -> dict[Layer, Plan]:
    return dict(sorted(plans.items(), key=lambda item: item[1].fit))


def _settle(matching: Matching, pending: dict[Slot, dict[Layer, Plan]], basis: Basis) -> list[list[Slot]]:
    """Accept what is forced, until only doubts are left. Returns the groups that went by order."""
    by_order = []
    while groups := _groups(matching, pending):
        layers, slots, reason = _surest(matching, groups)
        if reason is not None:
            matching.doubts.append(Doubt(slots, layers, reason))
        elif len(slots) > 1:
            by_order.append(slots)
        how: Basis = "guess" if reason else "order" if len(slots) > 1 else basis
        for slot, layer in zip(slots, layers, strict=False):
            matching.accept(slot, Match(layer, pending[slot][layer], how))
        for slot in slots:
            del pending[slot]
    return by_order


def _groups(matching: Matching, pending: dict[Slot, dict[Layer, Plan]]) -> dict[frozenset[Layer], list[Slot]]:
    """Slots by the free layers that fit them best."""
    groups: dict[frozenset[Layer], list[Slot]] = {}
    for slot, plans in pending.items():
        free = [layer for layer in plans if matching.is_free(layer)]
        if free:
            best = frozenset(layer for layer in free if plans[layer].fit == plans[free[0]].fit)
            groups.setdefault(best, []).append(slot)
    return groups


def _surest(
    matching: Matching, groups: dict[frozenset[Layer], list[Slot]]
) -> tuple[list[Layer], list[Slot], str | None]:
    """The next group to settle, and the doubt about it if no group is beyond doubt."""
    doubtful = []
    for layers, slots, reason in _judged(matching, groups):
        if reason is None:
            return layers, slots, None
        doubtful.append((layers, slots, reason))
    return doubtful[0]


def _judged(
    matching: Matching, groups: dict[frozenset[Layer], list[Slot]]
) -> Iterator[tuple[list[Layer], list[Slot], str | None]]:
    for options in sorted(groups, key=len):
        layers, slots = sort_layers(list(options)), groups[options]
        if len(slots) > len(layers):
            slots = [slot for slot in slots if slot not in matching.may_stay] or slots
        if len(layers) > len(slots):
            layers = [layer for layer in layers if layer not in matching.may_remain] or layers
        if len(slots) != len(layers):
            yield layers, slots, f"{len(layers)} fit, for {len(slots)} to fill"
        else:
            yield layers, slots, doubt_about_order(layers)


def _disorder(matching: Matching, slots: Sequence[Slot]) -> str | None:
    """Order is no evidence if the layers that shapes pair up are themselves in two orders."""
    by_kind: dict[str, list[Slot]] = {}
    for slot in slots:
        is_interchangeable = slot.hint in (None, "plain", "transposed")
        is_unnamed = slot in matching.matches and matching.matches[slot].basis in ("shape", "order")
        if is_unnamed and is_interchangeable and slot.kind != BARE and not slot.is_optional:
            by_kind.setdefault(slot.kind, []).append(slot)
    for same_kind in by_kind.values():
        for first, second in pairwise(same_kind):
            if comes_before(matching.matches[second].layer, matching.matches[first].layer):
                return (
                    f"the module has {first.label} before {second.label}, and the source has them the other way round"
                )
    return None
