"""Put nodes after those that they depend on, without recursion."""

from collections.abc import Callable, Iterable, Iterator

from tensorferry.errors import FormatError


def in_order(roots: Iterable[str], dependencies: Callable[[str], Iterable[str]]) -> list[str]:
    """The roots and all that they depend on. `roots` may be a list that grows meanwhile."""
    order: list[str] = []
    finished: dict[str, bool] = {}
    stack: list[tuple[str | None, Iterator[str]]] = [(None, iter(roots))]
    while stack:
        owner, pending = stack[-1]
        name = next(pending, None)
        if name is None:
            stack.pop()
            if owner is not None:
                finished[owner] = True
                order.append(owner)
        elif name not in finished:
            finished[name] = False
            stack.append((name, iter(dependencies(name))))
        elif not finished[name]:
            raise FormatError(f"node {name!r} depends on itself. The graph is damaged.")
    return order
