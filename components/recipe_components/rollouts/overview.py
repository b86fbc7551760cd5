"""What the user is shown of a step's groups: their metrics, some samples, and a warning if little is learned."""

import logging
from collections.abc import Sequence
from statistics import fmean

from recipe_components.objectives.advantages import Baseline
from recipe_components.rollouts.groups import Group
from recipe_engine import Sample
from recipe_engine.abilities import ScoredSample
from recipe_engine.metric_names import REWARD

log = logging.getLogger(__name__)

# A share is judged over at least so many groups, unless the run ends sooner.
_GROUPS_JUDGED = 32
_NEARLY_ALL, _RECOVERED = 0.9, 0.5


def metrics_of(groups: Sequence[Group]) -> dict[str, float]:
    replies = [reply for group in groups for reply in group.replies]
    tokens = sum(len(reply.tokens) for reply in replies)
    metrics = {
        "rollouts/reply_length": tokens / len(replies),
        "rollouts/entropy": sum(reply.entropy for reply in replies) / tokens,
        "rollouts/cut_off": fmean(reply.is_cut for reply in replies),
    }
    if not (replies[0].scores or any(reply.reward is not None for reply in replies)):
        return metrics
    deviations = [Baseline.of(reply.reward for reply in group.replies).deviation for group in groups]
    scores: dict[str, Sequence[float | None]] = {"mean": [reply.reward for reply in replies], "std": deviations}
    scores |= {name: [reply.scores[name] for reply in replies] for name in replies[0].scores}
    for name, values in scores.items():
        if known := [own for own in values if own is not None]:
            metrics[f"reward/{name}"] = fmean(known)
    return metrics | {"rollouts/tied": fmean(own == 0 for own in deviations)}


def samples_of(group: Group) -> list[Sample]:
    request = group.prompt["request"]
    prompt = request if isinstance(request, str) else str(request[-1]["content"])
    return [ScoredSample.of(prompt, reply.text, reply.reward) for reply in group.replies]


class Watch:
    """Warns when nearly every group ties, or nearly every reply is cut off. It does so again only after a recovery."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.warned: set[str] = set()
        self.has_judged = False

    def add(self, groups: Sequence[Group], step: int, is_last: bool) -> None:
        self.groups += groups
        if len(self.groups) < _GROUPS_JUDGED and (self.has_judged or not is_last):
            return
        metrics, count, self.groups, self.has_judged = metrics_of(self.groups), len(self.groups), [], True
        remedy = "No reward applies to any of their replies. Have one return a number."
        if REWARD in metrics:
            remedy = (
                f"The mean reward is {metrics[REWARD]:.3g}. If that is low, use easier prompts, a reward with "
                "partial credit, or a higher group_size or temperature. If it is high, the task is learned."
            )
        complaints = {
            "rollouts/tied": f"of the last {count} groups tie, and such a group teaches nothing. {remedy}",
            "rollouts/cut_off": (
                f"of the replies in the last {count} groups were cut off. Raise max_new_tokens, or shorten the prompts "
                "if they fill the model's positions."
            ),
        }
        failing = {name for name in complaints if metrics.get(name, 0) >= _NEARLY_ALL}
        for name in sorted(failing - self.warned):
            log.warning(f"rollouts: at step {step}, {metrics[name]:.0%} {complaints[name]}")
        self.warned = failing | {name for name in self.warned if metrics[name] > _RECOVERED}
