"""What a row of a data set is: an Example, another message, a TFDS example, or one step of an episode."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tensorferry.errors import TensorferryError
from tensorferry.records.decode.batches import BatchDecoder
from tensorferry.records.decode.functions import optional_function
from tensorferry.records.decode.inference import infer_spec
from tensorferry.records.decode.messages import parsing
from tensorferry.records.decode.spec import Spec, checked_spec
from tensorferry.records.engine.recipe import Recipe
from tensorferry.records.files.paths import Paths
from tensorferry.records.files.scanning import DamageLog, OnDamage, Source
from tensorferry.records.files.selection import Selection
from tensorferry.records.tfds.decoding import TfdsDecoder
from tensorferry.records.tfds.episode_steps import EpisodeSplitter, EpisodeWork, sample_episodes
from tensorferry.records.tfds.episodes import Windows, checked_offsets
from tensorferry.records.tfds.features import Leaf
from tensorferry.records.tfds.folder import DecodeImages, Folder
from tensorferry.records.tfds.steps import StepSplitter, sequence_path, step_leaves
from tensorferry.records.tfds.window_decoding import WindowDecoder


class Contents(NamedTuple):
    recipe: Recipe
    spec: Spec
    step_facts: Sequence[Any] = ()
    """What the size of a step depends on, and with it how many fit a shuffle window."""


@dataclass(frozen=True)
class Choices:
    """These arguments of a `RecordDataset`."""

    spec: Spec | None
    parse: Callable[..., Any] | None
    split: str | None
    features: Iterable[str] | None
    decode_images: DecodeImages
    steps: bool | str
    offsets: Mapping[str, Sequence[int]] | None
    filter_episode: Callable[..., Any] | None
    map_episode: Callable[..., Any] | None

    def __post_init__(self) -> None:
        if not isinstance(self.steps, bool | str):
            raise TensorferryError(f"steps must be True, False or the name of a sequence, not {self.steps!r}.")
        if self._holds_episodes and not self.steps:
            raise TensorferryError(
                "offsets, filter_episode and map_episode need steps=True. For whole episodes, use filter and map."
            )
        if self._needs_tfds and (self.spec is not None or self.parse is not None):
            reads = "A spec reads stored keys" if self.parse is None else "parse reads stored records"
            raise TensorferryError(f"{reads}, so steps, features and decode_images do not go with it.")

    @property
    def chosen_split(self) -> str | None:
        return "train" if self.split is None and self._needs_tfds else self.split

    def contents(self, paths: Paths, selection: Selection, seed: int, on_damage: OnDamage) -> Contents:
        if self.parse is not None:
            return Contents(Recipe(parsing(self.parse, self.spec), seed=seed), self.spec or {})
        if self.chosen_split is None or self.spec is not None:
            source = Source(selection.paths, on_damage)
            spec = infer_spec(source, selection.blocks(source))[0] if self.spec is None else checked_spec(self.spec)
            return Contents(Recipe(partial(BatchDecoder, spec=spec, inferred=self.spec is None), seed=seed), spec)
        leaves = Folder(paths).chosen_leaves(self.features, self.decode_images)
        TfdsDecoder(Source([]), leaves)  # It refuses what it could not decode.
        recipe = Recipe(partial(TfdsDecoder, leaves=leaves), seed=seed)
        if not self.steps:
            return Contents(recipe, {})
        recipe = replace(recipe, sequence="steps" if self.steps is True else self.steps)
        if self._holds_episodes:
            return self._with_episodes(recipe, leaves, selection, skips=DamageLog(on_damage).skips)
        decoder = partial(TfdsDecoder, leaves=step_leaves(leaves, recipe.sequence))
        splitter = partial(StepSplitter, leaves=leaves, sequence=recipe.sequence)
        return Contents(replace(recipe, decoder=decoder, splitter=splitter), {}, [leaf.name for leaf in leaves])

    @property
    def _holds_episodes(self) -> bool:
        return any(choice is not None for choice in (self.offsets, self.filter_episode, self.map_episode))

    @property
    def _needs_tfds(self) -> bool:
        return bool(self.steps) or self.features is not None or self.decode_images is not True

    def _with_episodes(self, recipe: Recipe, leaves: list[Leaf], selection: Selection, *, skips: bool) -> Contents:
        offsets = checked_offsets({} if self.offsets is None else self.offsets)
        work = EpisodeWork(
            leaves,
            Windows(sequence_path(leaves, recipe.sequence), {}, offsets),
            optional_function("filter_episode", self.filter_episode),
            optional_function("map_episode", self.map_episode),
        )
        work, lengths, row_bytes, largest_record = sample_episodes(selection, work, recipe.keys(0), skips=skips)
        recipe = replace(
            recipe,
            decoder=partial(WindowDecoder, windows=work.windows),
            splitter=partial(EpisodeSplitter, work=work),
            changes_episodes=bool(work.filter or work.map),
            row_bytes=row_bytes,
            largest_record=largest_record,
        )
        # Functions cannot be compared, but what they make of the first episodes can.
        steps = sorted((key, numbers.tolist()) for key, numbers in offsets.items())
        return Contents(recipe, {}, [(*feature, steps, lengths) for feature in sorted(work.windows.features.items())])
