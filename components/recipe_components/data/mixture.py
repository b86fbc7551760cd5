"""Several data sets as one."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from recipe_components.data.examples import Origin
from recipe_components.data.grouping import shuffled
from recipe_components.data.info import TokenDatasetInfo
from recipe_components.data.interleaving import Interleaving, WhenExhausted
from recipe_components.data.prompt_digests import joined_digests
from recipe_components.data.prompt_style import shared_by
from recipe_components.traits import LOSS_WEIGHTS, PREFERENCES
from recipe_engine import ENDLESS, BaseRecipe, Callback, OptionError, Recipe, Span, Void
from recipe_engine.config.spec import Spec
from recipe_engine.declarations import DatasetInfo, LoaderInfo
from recipe_engine.errors import suggest

_COUNTS = ("num_examples", "num_tokens", "num_label_tokens", "num_images", "num_padding_tokens")


class Mixture(Callback):
    """Named data sets that take turns. As a validation set, it has each of their examples once, unweighted.

    With a stream among them it is a stream itself, in which each set starts again when it runs out.

    Args:
        datasets: A `_target_` node under each name.
        weights: Each one's share of the examples, in proportion. By default, their sizes, so a stream needs them.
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
            if not len(member):
                raise OptionError(f"datasets.{name}", "has no examples.")
            if len(member) == ENDLESS:
                _check_stream(name, weights, when_exhausted)
        # By name, so that the order in which a recipe lists them, which is not compared on resume, has no effect.
        names = sorted(datasets)
        self.members = [datasets[name] for name in names]
        self.origins = [Origin(name, (loss_weights or {}).get(name, 1.0), len(datasets[name])) for name in names]
        self.tells_origins = recipe.provides(LOSS_WEIGHTS)
        self.by_origin = dict(zip(self.origins, self.members, strict=True))
        sizes = [origin.size for origin in self.origins]
        self.weights = [weights[name] for name in names] if weights else sizes
        self.is_endless = ENDLESS in sizes
        self.starts = list(itertools.accumulate(sizes, initial=0))
        self.orders: dict[int, tuple[int, np.ndarray]] = {}
        self.seen = dict.fromkeys(names, 0)
        held_out = {name: own for name in names if (own := DatasetInfo(datasets[name]).held_out)}
        self.held_out = Mixture(recipe, held_out) if held_out else None
        if self.is_endless:
            shares = [f" It makes {weight / sum(self.weights):.1%} of the examples." for weight in self.weights]
        else:
            self.interleaving = Interleaving(sizes, self.weights, when_exhausted)
            self.epoch_length = sum(self.interleaving.turns)
            shares = [
                f" It makes {turns / self.epoch_length:.1%} of an epoch, in {turns / size:.2f} passes."
                for turns, size in zip(self.interleaving.turns, sizes, strict=True)
            ]
            self._join_tables()
        self._speak_for_members(shares if weights else [""] * len(names))

    def _speak_for_members(self, shares: list[str]) -> None:
        infos = [DatasetInfo(member) for member in self.members]
        lines, self.warnings = [f"a mixture of {', '.join(self.seen)}."], []
        for (name, _, size), share, info in zip(self.origins, shares, infos, strict=True):
            about = info.summary or ("A stream." if size == ENDLESS else f"{size:,} examples.")
            lines.append(f"{name}: {about}{share}")
            self.warnings += [f"{name}: {line}" for line in info.warnings]
        self.summary = "\n  ".join(lines)
        fingerprints = [info.fingerprint for info in infos]
        self.fingerprint = hashlib.sha256(repr([self.starts, fingerprints]).encode()).hexdigest()
        self.stop_tokens = sorted({token for info in infos for token in info.stop_tokens})
        self.prompt_style = shared_by([dict(info.prompt_style) for info in infos])
        self.checks_context = all(TokenDatasetInfo(member).checks_context for member in self.members)
        units = {TokenDatasetInfo(member).item_name for member in self.members}
        self.item_name = units.pop() if len(units) == 1 else "rows"
        own = map(TokenDatasetInfo, self.members)
        self.has_images = self.is_endless and any(info.has_images or info.image_counts is not None for info in own)

    def _join_tables(self) -> None:
        """Join what the data sets know of each of their examples."""
        infos = [DatasetInfo(member) for member in self.members]
        follows = [(TokenDatasetInfo(member).continues, len(member)) for member in self.members]
        self.continues = np.concatenate([np.zeros(size, bool) if own is None else own for own, size in follows])
        images = [(TokenDatasetInfo(member).image_counts, len(member)) for member in self.members]
        if any(counts is not None for counts, _ in images):
            self.image_counts = np.concatenate([np.zeros(size, int) if own is None else own for own, size in images])
        if len(lengths := [info.lengths for info in infos if info.lengths is not None]) == len(infos):
            self.lengths = np.concatenate(lengths)
        if len({info.sequence_length for info in infos}) == 1:
            self.sequence_length = infos[0].sequence_length
        own = [TokenDatasetInfo(member) for member in self.members]
        self.row_sets = [rows for info in own for rows in info.row_sets] if all(info.row_sets for info in own) else []
        if len(finders := [info.prompt_digests for info in own if info.prompt_digests]) == len(own):
            self.prompt_digests = partial(joined_digests, finders)

    def highest_token(self) -> int:
        finders = (TokenDatasetInfo(member).highest_token for member in self.members)
        return max((find() for find in finders if find), default=0)

    def __len__(self) -> int:
        return ENDLESS if self.is_endless else self.starts[-1]

    def one_pass(self) -> Iterator[Any]:
        """Yield each example once, in file order, from each data set in turn."""
        passes = (
            own.one_pass() if len(own) == ENDLESS else map(own.__getitem__, range(len(own))) for own in self.members
        )
        return (example for turn in itertools.zip_longest(*passes) for example in turn if example is not None)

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
            self.seen[name] += round(ranks * counts["num_examples"])
            if size != ENDLESS:
                run.metrics.sums.setdefault(f"data/{name}/num_epochs", 0)
                run.metrics.record({f"data/{name}/epochs": self.seen[name] / size})

    def state_dict(self) -> dict[str, int]:
        return self.seen

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.seen = dict(state)

    @staticmethod
    def provides(options: Mapping[str, Any]) -> tuple[str, ...]:
        return (PREFERENCES,) if _with_preferences(options.get("datasets")) else ()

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
        if preferring := _with_preferences(options["datasets"]):
            for name in (name for name in names if name not in preferring):
                problem = f"is not preference data, as {preferring[0]} is, and no objective learns from both kinds."
                yield OptionError(f"datasets.{name}", f"{problem} Train on them in two runs.")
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


def _with_preferences(datasets: object) -> list[str]:
    members = datasets.items() if isinstance(datasets, dict) else ()
    return [name for name, member in members if isinstance(member, Spec) and PREFERENCES in member.traits]


def _check_stream(name: str, weights: object, when_exhausted: WhenExhausted) -> None:
    if not weights:
        remedy = "Give the mixture weights, or limit the stream with max_rows, as a validation set must."
        raise OptionError(f"datasets.{name}", f"is a stream, whose size cannot set its share. {remedy}")
    if when_exhausted != "repeat":
        remedy = "Remove it, or limit the stream with max_rows."
        raise OptionError(
            "when_exhausted", f"is {when_exhausted}, but with the stream {name} there are no epochs. {remedy}"
        )
