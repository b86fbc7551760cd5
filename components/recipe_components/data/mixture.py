"""Several data sets as one."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from recipe_components.data.examples import Origin
from recipe_components.data.grouping import shuffled
from recipe_components.data.info import TokenDatasetInfo
from recipe_components.data.interleaving import Interleaving, WhenExhausted
from recipe_components.data.prompt_style import shared_by
from recipe_components.traits import LOSS_WEIGHTS
from recipe_engine import ENDLESS, BaseRecipe, Callback, OptionError, Recipe, Span, Void
from recipe_engine.config.spec import Spec
from recipe_engine.declarations import DatasetInfo, LoaderInfo
from recipe_engine.errors import suggest

_COUNTS = ("num_examples", "num_tokens", "num_label_tokens", "num_images", "num_padding_tokens", "num_epochs")


class Mixture(Callback):
    """Named data sets that take turns. As a validation set, it has each of their examples once, unweighted.

    Args:
        datasets: A `_target_` node under each name.
        weights: Each one's share of the examples, in proportion. By default, their sizes.
        loss_weights: What the loss of each one's tokens is multiplied by. By default 1.
        when_exhausted: A set that runs out is shuffled and starts again, until all have been seen (`repeat`); ends the
            epoch, and the others go on from where they were in the next (`stop`); or sits out the epoch (`drop`).
    """

    void_options = (
        Void(
            "when_exhausted",
            when=lambda options, recipe: not options["weights"],
            reason="without weights, since all sets then run out together. Set those, or remove this.",
        ),
    )

    def __init__(
        self,
        recipe: Recipe,
        datasets: Annotated[dict[str, Any], Field(min_length=1)],
        weights: dict[str, PositiveFloat] | None = None,
        loss_weights: dict[str, NonNegativeFloat] | None = None,
        when_exhausted: WhenExhausted = "repeat",
    ) -> None:
        for name, member in datasets.items():
            if len(member) in (0, ENDLESS):
                problem = "is a stream, and a mixture needs to know each size" if len(member) else "has no examples"
                raise OptionError(f"datasets.{name}", f"{problem}.")
        # By name, so that the order in which a recipe lists them, which is not compared on resume, has no effect.
        names = sorted(datasets)
        self.members = [datasets[name] for name in names]
        self.origins = [Origin(name, (loss_weights or {}).get(name, 1.0), len(datasets[name])) for name in names]
        self.tells_origins = recipe.provides(LOSS_WEIGHTS)
        sizes = [origin.size for origin in self.origins]
        self.starts = list(itertools.accumulate(sizes, initial=0))
        self.interleaving = Interleaving(sizes, [weights[name] for name in names] if weights else sizes, when_exhausted)
        self.epoch_length = sum(self.interleaving.turns)
        self.orders: dict[int, tuple[int, np.ndarray]] = {}
        self.seen = dict.fromkeys(names, 0)
        held_out = {name: own for name in names if (own := DatasetInfo(datasets[name]).held_out)}
        self.held_out = Mixture(recipe, held_out) if held_out else None
        self._speak_for_members(has_weights=weights is not None)

    def _speak_for_members(self, has_weights: bool) -> None:
        infos = [DatasetInfo(member) for member in self.members]
        lines, self.warnings = [f"a mixture of {', '.join(self.seen)}."], []
        for origin, turns, info in zip(self.origins, self.interleaving.turns, infos, strict=True):
            share = f" It makes {turns / self.epoch_length:.1%} of an epoch, in {turns / origin.size:.2f} passes."
            lines.append(f"{origin.name}: {info.summary or f'{origin.size:,} examples.'}{share if has_weights else ''}")
            self.warnings += [f"{origin.name}: {line}" for line in info.warnings]
        self.summary = "\n  ".join(lines)
        fingerprints = [info.fingerprint for info in infos]
        self.fingerprint = hashlib.sha256(repr([self.starts, fingerprints]).encode()).hexdigest()
        self.stop_tokens = sorted({token for info in infos for token in info.stop_tokens})
        self.prompt_style = shared_by([dict(info.prompt_style) for info in infos])
        self.checks_context = all(TokenDatasetInfo(member).checks_context for member in self.members)
        follows = [(TokenDatasetInfo(member).continues, len(member)) for member in self.members]
        self.continues = np.concatenate([np.zeros(size, bool) if own is None else own for own, size in follows])
        images = [(TokenDatasetInfo(member).image_counts, len(member)) for member in self.members]
        if any(counts is not None for counts, _ in images):
            self.image_counts = np.concatenate([np.zeros(size, int) if own is None else own for own, size in images])
        if len(lengths := [info.lengths for info in infos if info.lengths is not None]) == len(infos):
            self.lengths = np.concatenate(lengths)
        if len({info.sequence_length for info in infos}) == 1:
            self.sequence_length = infos[0].sequence_length

    def highest_token(self) -> int:
        finders = (TokenDatasetInfo(member).highest_token for member in self.members)
        return max((find() for find in finders if find), default=0)

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self.starts, index) - 1
        return self.members[number][index - self.starts[number]]

    def origin_of(self, index: int) -> Origin | None:
        return self.origins[bisect.bisect_right(self.starts, index) - 1] if self.tells_origins else None

    def drawn(self, span: Span, shuffle_seed: int | None) -> list[int]:
        indices = []
        for number, turn in self.interleaving.between(span.start, span.stop):
            name, _, size = self.origins[number]
            passes, place = divmod((span.epoch - 1) * self.interleaving.turns[number] + turn, size)
            if shuffle_seed is not None:
                if self.orders.get(number, [None])[0] != passes:
                    continues = TokenDatasetInfo(self.members[number]).continues
                    self.orders[number] = passes, shuffled(size, continues, shuffle_seed, "order", name, passes)
                place = int(self.orders[number][1][place])
            indices.append(self.starts[number] + place)
        return indices

    def after_backward(self, run: BaseRecipe) -> None:
        if LoaderInfo(run.dataloader).dataset is not self or not self.tells_origins:
            return
        # Under local steps a rank counts only its own examples, and the mean of the ranks' metrics is logged.
        ranks = run.mesh.ranks.count // run.mesh.step_ranks.count
        for name, _, size in self.origins:
            counts = {key: run.metrics.sums.setdefault(f"data/{name}/{key}", 0) for key in _COUNTS}
            self.seen[name] += ranks * counts["num_examples"]
            run.metrics.record({f"data/{name}/epochs": self.seen[name] / size})

    def state_dict(self) -> dict[str, int]:
        return self.seen

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.seen = dict(state)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        names = list(options["datasets"]) if isinstance(options["datasets"], dict) else []
        if not names:
            yield OptionError("datasets", "must be a mapping of names of your choice, each with its own _target_.")
        for name in names:
            member, place = options["datasets"][name], f"datasets.{name}"
            if not re.fullmatch(r"[\w-]+", name):
                yield OptionError(place, "names keys of the logs, so it may have only letters, digits, _ and -.")
            elif not isinstance(member, Spec):
                yield OptionError(place, "needs a _target_, such as recipe_components.data.ChatDataset.")
            elif member.target is Mixture or member.options.get("on_device"):
                yield OptionError(place, "cannot be a mixture itself, or be kept on the device.")
        is_validated = any(
            recipe.specs[slot].options.get("datasets") is options["datasets"] for slot in recipe.validation_slots
        )
        for option in ("weights", "loss_weights"):
            if options[option] and is_validated:
                yield OptionError(option, "has no effect in validation, which logs each set's own loss. Remove it.")
            for name in (options[option] or {}).keys() - set(names):
                yield OptionError(f"{option}.{name}", f"is not one of the datasets.{suggest(name, names)}")
        if options["weights"] and (lacking := [name for name in names if name not in options["weights"]]):
            yield OptionError("weights", f"lacks {', '.join(lacking)}. Give every data set one.")
        if options["loss_weights"] and "objective" in recipe.specs and not recipe.provides(LOSS_WEIGHTS):
            yield OptionError(
                "loss_weights", f"needs an objective that provides `{LOSS_WEIGHTS}`, as the default does."
            )
        loader = recipe.specs["dataloader"].options if "dataloader" in recipe.specs else {}
        if options["when_exhausted"] == "drop" and loader.get("pack_length"):
            yield OptionError("when_exhausted", "is drop, whose order packing would undo. Use repeat or stop.")
