"""The user's say in which weights train."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from tensorferry.errors import TensorferryError


class TrainableChoice:
    """Shell-style patterns over the weights' original names. `frozen` wins over `trainable`."""

    def __init__(self, trainable: Sequence[str] = (), frozen: Sequence[str] = ()) -> None:
        self._verdicts = dict.fromkeys(trainable, True) | dict.fromkeys(frozen, False)
        self._unused = set(self._verdicts)

    def decide(self, name: str, default: bool | None) -> bool | None:
        matching = [pattern for pattern in self._verdicts if pattern == name or fnmatchcase(name, pattern)]
        self._unused.difference_update(matching)
        return all(self._verdicts[pattern] for pattern in matching) if matching else default

    def refuse_unused_patterns(self) -> None:
        if self._unused:
            patterns = ", ".join(map(repr, sorted(self._unused)))
            raise TensorferryError(
                f"no float weight of the model matches {patterns}. `tensorferry weights` lists them, "
                "or `tensorferry inspect` for an ONNX model."
            )
