"""Turns a step's prompts into groups of scored replies."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from statistics import fmean
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import tensor

from recipe_components.data.examples import PromptRow
from recipe_components.data.prompting import Prompting
from recipe_components.evaluation.reading import CaseReader
from recipe_components.generation.decoding import Decoder, Request
from recipe_components.lm import GenerationSettings
from recipe_components.loggers.samples import publish
from recipe_components.rollouts.full_size import FullSizeLoader
from recipe_components.rollouts.groups import Group, Reply, batch_of
from recipe_components.rollouts.options import NamedReward, by_name, check_options
from recipe_components.rollouts.overview import Watch, metrics_of, samples_of
from recipe_components.rollouts.rewards import Rewards
from recipe_components.traits import CLASSIFIER, DENOISER, STEPS_EACH_MICROBATCH
from recipe_engine import (
    BaseRecipe,
    Batch,
    Callback,
    ContextLength,
    Filler,
    Loader,
    OptionError,
    Recipe,
    TrainingError,
    WholeStep,
)
from recipe_engine.config.traits import LOCAL_STEPS
from recipe_engine.declarations import DatasetInfo, SchedulerInfo
from recipe_engine.errors import some
from recipe_engine.mesh import DATA
from recipe_engine.rng import derive_seed

log = logging.getLogger(__name__)


class GroupSampler(Callback):
    """Sample a group of replies to each prompt from the model as it is, and score them.

    A reply's draws depend on the seed, the step and the row. In validation, they are the same at every step.

    Args:
        rewards: By name, or in a list: your function as `file.py:function`, a metric of `eval` such as `exact_match`,
            or a reward model as `{model: NAME}`, for an entry of `models`.
        reward_weights: By name, what a reward is multiplied by in the sum. By default 1.
        group_size: The replies to each prompt.
        max_new_tokens: Where a reply is cut off.
        temperature: What the logits are divided by, in sampling and in GRPO's loss.
        stop: Texts at which a reply ends. They are trained on, and no part of the text that is scored.
        use_generation_config: Also apply the `top_k`, `top_p`, repetition penalty and their like of the model's
            generation_config.json. The loss knows nothing of them.
        batch_size: The most replies that are sampled together. Fewer are if their KV cache would not fit.
        log_samples_every: Log one group with its rewards at the first step, at the last, and at those that this
            divides. With 0, none.
    """

    conflicts: ClassVar = {
        **dict.fromkeys((CLASSIFIER, DENOISER), "that model writes no replies. Use a causal language model."),
        LOCAL_STEPS: "its replicas do not meet at each step. Use a plain optimizer.",
        STEPS_EACH_MICROBATCH: "the model would change while it learns from one set of samples. Use a plain optimizer.",
    }
    free_on_resume = ("batch_size", "log_samples_every")
    check_options = staticmethod(check_options)

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: Any,
        processor: Any,
        training_data: Any,
        validation_data: Mapping[str, Any],
        model_context: ContextLength | None,
        rewards: dict[str, NamedReward] | list[NamedReward] | None = None,
        reward_weights: dict[str, float] | None = None,
        group_size: PositiveInt = 8,
        max_new_tokens: PositiveInt = 256,
        temperature: PositiveFloat = 1.0,
        stop: list[Annotated[str, Field(min_length=1)]] | None = None,
        use_generation_config: bool = False,
        batch_size: PositiveInt = GenerationSettings.batch_size,
        log_samples_every: NonNegativeInt = 10,
    ) -> None:
        if tokenizer is None:
            raise OptionError("", "needs a tokenizer, and the model has none. Name one in `tokenizer`.")
        info = DatasetInfo(training_data)
        self.reader = CaseReader(Prompting.of(recipe, info.prompt_style), tokenizer, processor)
        self.rewards = Rewards(by_name(rewards), reward_weights or {}, self.reader)
        self.rewards.look_through([training_data, *validation_data.values()])
        self.settings = GenerationSettings(
            max_new_tokens,
            temperature,
            info.stop_tokens,
            batch_size,
            logits_processors=use_generation_config,
            logprobs=True,
        )
        self.group_size, self.stop, self.log_samples_every = group_size, stop or (), log_samples_every
        self.positions = model_context.tokens if model_context and model_context.is_strict else None
        self.watch, self.last_step, self.sources = Watch(), 0, self.rewards.sources()
        # The replies of all ranks that further updates will learn from, each group's with its row's key.
        self.kept: list[tuple[int, list[Reply]]] = []
        self.of_validation: dict[str, float] = {}

    def at_full_size(self, loader: Loader) -> Loader:
        return FullSizeLoader(loader, self.group_size, self.settings.max_new_tokens, self.positions)

    def on_start(self, run: BaseRecipe) -> None:
        self.rewards.take_models(run)

    def roll_out(self, run: BaseRecipe, batches: Iterable[Batch], split: str) -> list[Batch]:
        own = [None if isinstance(batch, Filler) else batch["prompts"] for batch in batches]
        step = WholeStep([], ranks=run.mesh.ranks, share=run.mesh.index(*DATA))
        shares = step.gather([prompt for prompts in own for prompt in prompts or ()])
        prompts, is_fresh = list(chain(*shares.values())), True
        if split == "training":
            groups, is_fresh = self._of_step(run, prompts)
        else:
            groups, self.of_validation = self._scored_groups(run, prompts, "validation")
        # Any reply will do for a rank that only keeps in step.
        filler, temperature = Group(-1, groups[0].prompt, groups[0].replies[:1]), self.settings.temperature
        mine = islice(groups, sum(len(shares[share]) for share in shares if share < step.share), None)
        return [
            batch_of(list(islice(mine, len(prompts))), temperature, is_fresh)
            if prompts
            else Filler(batch_of([filler], temperature))
            for prompts in own
        ]

    def _of_step(self, run: BaseRecipe, prompts: Sequence[PromptRow]) -> tuple[list[Group], bool]:
        """Return the step's groups, and whether they have just been sampled."""
        if is_fresh := [key for key, _ in self.kept] != [prompt["key"] for prompt in prompts]:
            groups, metrics = self._scored_groups(run, prompts, run.step)
            self.watch.add(groups, run.step, run.step + self._updates_left(run) >= run.step_scheduler.total_steps)
        else:
            groups = [Group(number, prompts[number], replies) for number, (_, replies) in enumerate(self.kept)]
            metrics = metrics_of(groups)
        self.kept = [(group.prompt["key"], group.replies) for group in groups] if self._updates_left(run) else []
        self.last_step = run.step
        run.metrics.record(metrics)
        if (every := self.log_samples_every) and (
            run.step % every == 0 or run.step in (1, run.step_scheduler.total_steps)
        ):
            publish(run, run.step, samples_of(groups[0]))
        return groups, is_fresh

    def _updates_left(self, run: BaseRecipe) -> int:
        return -run.step % SchedulerInfo(run.step_scheduler).updates_per_batch

    def _scored_groups(
        self, run: BaseRecipe, prompts: Sequence[PromptRow], occasion: object
    ) -> tuple[list[Group], dict[str, float]]:
        """Share the work out, and return the groups of all ranks with their metrics."""
        ranks, seeds, repeats = run.mesh.ranks, [], Counter[int]()
        for prompt in prompts:  # Copies of a row get replies of their own.
            repeats[key := prompt["key"]] += 1
            seeds.append(
                [derive_seed(run.recipe.seed, occasion, key, repeats[key], own) for own in range(self.group_size)]
            )
        share = slice(ranks.rank, None, ranks.count)
        if run.mesh.splits_model:  # Ranks that share a model must all make the same calls.
            replies = self.sample(run, prompts, seeds)[share]
        else:
            replies = ranks.without_timeout(lambda: self.sample(run, prompts[share], seeds[share]))
        own = list(map(Group, range(len(prompts))[share], prompts[share], replies))
        found = ranks.each(lambda: (own, self.rewards.score(own, run)))
        groups = sorted(chain.from_iterable(groups for groups, _ in found), key=lambda group: group.number)
        names = dict.fromkeys(name for _, logged in found for name in logged)
        logged = {f"reward_log/{name}": fmean(chain(*(own.get(name, ()) for _, own in found))) for name in names}
        return groups, metrics_of(groups) | logged

    def sample(
        self, run: BaseRecipe, prompts: Sequence[PromptRow], seeds: Sequence[Sequence[int]]
    ) -> list[list[Reply]]:
        """Return a reply for each seed of each prompt. A subclass may get them elsewhere."""
        prompter, found = self.reader.prompter, {}
        decoder = Decoder(run.model, prompter.tokenizer, run.mesh, self.settings, self.stop)
        for is_plain in (False, True):
            places = [
                (number, member)
                for number, prompt in enumerate(prompts)
                if isinstance(prompt["request"], str) == is_plain
                for member in range(len(seeds[number]))
            ]
            requests = (
                Request({"input_ids": tensor([prompts[at]["input_ids"]])}, seeds[at][own]) for at, own in places
            )
            shown = prompter.shown_tokens if places and not is_plain else ()
            for place, text, drawn in decoder.completions(requests, is_plain, shown) if places else ():
                found[places[place]] = Reply(
                    drawn.tokens, list(drawn.logprobs), text, drawn.is_cut, sum(drawn.entropies)
                )
        return [[found[number, member] for member in range(len(own))] for number, own in enumerate(seeds)]

    def after_backward(self, run: BaseRecipe) -> None:
        if self.last_step != run.step:
            raise TrainingError(
                "rollouts was not asked for this step's samples. In your recipe's train_step, pass "
                'list(self.rollouts.roll_out(self, batches, "training")) to the executor.'
            )

    def measure_validation(self, run: BaseRecipe, split: str) -> Mapping[str, Any]:
        return self.of_validation

    def state_dict(self) -> dict[str, Any]:
        kept = [[key, list(map(asdict, replies))] for key, replies in self.kept]
        return {"kept": kept, "sources": self.sources, "settings": self._digest()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        changed = [name for name, now in self.sources.items() if state["sources"].get(name, now) != now]
        if changed:
            log.warning(f"rollouts: the file of {some(changed)} has changed, so rewards may differ from earlier ones.")
        if not changed and state["settings"] == self._digest():
            self.kept = [(key, [Reply(**own) for own in replies]) for key, replies in state["kept"]]
        elif state["kept"]:
            log.warning("rollouts: the checkpoint's replies were drawn or scored otherwise, so new ones are sampled.")

    def _digest(self) -> int:
        """Hash what decides how replies are drawn and scored, besides the rewards' code."""
        rewards = sorted((name, float(self.rewards.weights.get(name, 1))) for name in self.rewards.named)
        return derive_seed(replace(self.settings, batch_size=1), self.group_size, self.stop, rewards)
