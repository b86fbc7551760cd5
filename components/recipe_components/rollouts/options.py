"""The rewards that a recipe may name, and what `check` refuses beside `rollouts`."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from recipe_components.evaluation.metrics import METRICS
from recipe_components.evaluation.own_metrics import metric_of, metrics_named, name_of
from recipe_components.objectives import Distillation
from recipe_components.objectives.next_token import NextToken
from recipe_components.rollouts.rewards import ModelReward, Reward
from recipe_components.traits import PROMPTS, REWARDED, SCORER
from recipe_engine import NoEffect, OptionError, Recipe, RecipeError
from recipe_engine.config.spec import Spec
from recipe_engine.errors import some, suggest

_DATASET = "recipe_components.data.PromptDataset"
_SCORER = "recipe_components.classification.SequenceScorer"
_OF_REPLIES = tuple(name for name, metric in METRICS.items() if metric.reads == "reply")

if TYPE_CHECKING:
    NamedReward = Reward
else:
    NamedReward = Literal[_OF_REPLIES] | Callable[..., Any] | ModelReward


def by_name(rewards: Mapping[str, Any] | list[Any] | None) -> dict[str, Any]:
    """Name the rewards of a list after themselves. Beside a function, a `ModelReward` comes as a mapping."""
    own = list(map(_as_reward, rewards.values() if isinstance(rewards, Mapping) else rewards or ()))
    names = [str(name) for name in rewards] if isinstance(rewards, Mapping) else list(map(_name_of, own))
    for name in (name for name in names if names.count(name) > 1):
        raise OptionError("rewards", f"has two that are named {name}. Write it as a mapping, with a name for each.")
    return dict(zip(names, own, strict=True))


def _as_reward(item: Any) -> Any:
    if not isinstance(item, Mapping):
        return item
    if set(item) != {"model"}:
        raise OptionError("rewards", f"has a mapping of {some(item)}. Write {{model: NAME}}, or add a _target_.")
    return ModelReward(str(item["model"]))


def _name_of(reward: Any) -> str:
    if isinstance(reward, ModelReward):
        return reward.model
    return reward if isinstance(reward, str) else name_of(reward.target if isinstance(reward, Spec) else reward)


def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
    try:
        rewards = by_name(options["rewards"])
    except OptionError as error:
        yield error
        return
    for name, reward in rewards.items():
        if problem := _problem_with(name, reward, recipe):
            yield OptionError(f"rewards.{name}", problem)
    for name in (name for name in options["reward_weights"] or () if name not in rewards):
        hint = suggest(name, rewards, f"There are {', '.join(rewards) or 'none'}.")
        yield OptionError(f"reward_weights.{name}", f"names no reward.{hint}")
    used = {own.model for own in rewards.values() if isinstance(own, ModelReward)}
    for name in (name for name, own in recipe.models.items() if own.provides(SCORER) and name not in used):
        yield NoEffect("rewards", f"does not name models.{name}, which so has no effect. Add {{model: {name}}}.")
    yield from _objective_problems(options, recipe)
    yield from _data_problems(recipe)
    for axis in (axis for axis in ("pp_size", "cp_size") if recipe.axis_sizes[axis] > 1):
        yield OptionError("", f"samples one token at a time, which distributed.{axis} cannot. Use dp_shard_size.")
    if "distributed" in recipe.specs and recipe.specs["distributed"].options.get("sequence_parallel"):
        yield OptionError("", "samples one token at a time, which distributed.sequence_parallel cannot. Remove that.")


def _problem_with(name: str, reward: Any, recipe: Recipe) -> str | None:
    if name in ("mean", "std") or not re.fullmatch(r"[\w-]+", name):
        return "needs another name, of letters, digits, _ and -. reward/mean and reward/std are those of all rewards."
    if isinstance(reward, ModelReward):
        if not (named := recipe.models.get(reward.model)):
            return f"needs models.{reward.model}.{suggest(reward.model, recipe.models, 'Name a reward model there.')}"
        return (
            None
            if named.provides(SCORER)
            else f"needs a reward model. Set models.{reward.model}._target_ to {_SCORER}."
        )
    if not isinstance(reward, Spec) and reward not in _OF_REPLIES:
        return f"is not a reward.{suggest(str(reward), _OF_REPLIES, f'Use file.py:function, or {_listed()}.')}"
    if isinstance(reward, Spec) and reward.is_partial and inspect.isclass(reward.target):
        return (
            f"is a class. To score with an instance of it, write {{_target_: {reward.target_name}}}, with its options."
        )
    try:
        if not isinstance(reward, Spec):
            metrics_named([reward], is_classifier=False)
        elif reward.is_partial and not reward.options:
            metric_of(reward.target, name)
    except RecipeError as error:
        return f"cannot be used: {error}"
    return None


def _listed() -> str:
    return ", ".join(_OF_REPLIES)


def _objective_problems(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
    kind = recipe.specs["objective"].kind if "objective" in recipe.specs else None
    if recipe.provides(REWARDED):
        if not options["rewards"]:
            yield OptionError(
                "rewards",
                "is missing, and the objective learns from them. Add one, as in [my_rewards.py:correct].",
            )
        if options["group_size"] < 2:
            yield OptionError("group_size", "is 1, and a reply is compared with the others of its group. Raise it.")
    elif kind is NextToken:
        remedy = "Set objective._target_ to recipe_components.objectives.GRPO, or to Distillation."
        yield OptionError("", f"would have the model taught its own samples, good or bad. {remedy}")
    elif kind is Distillation and options["reward_weights"]:
        yield NoEffect("reward_weights", "changes only what is logged, since the objective learns from no reward.")


def _data_problems(recipe: Recipe) -> Iterator[OptionError]:
    for slot in (slot for slot in ("dataset", *recipe.validation_slots) if slot in recipe.specs):
        for spec in recipe.specs[slot].family:
            if "datasets" not in spec.options and not spec.is_partial and PROMPTS not in spec.traits:
                yield OptionError("", f"needs {PROMPTS} in {slot}. Set {spec.path}._target_ to {_DATASET}.")
    for option in ("pack_length", "collate_fn") if "dataloader" in recipe.specs else ():
        if recipe.specs["dataloader"].options.get(option):
            yield OptionError("", f"makes the batches itself, of whole groups. Remove dataloader.{option}.")
