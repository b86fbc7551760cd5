"""Finds how many micro-batches a run may take through each block together, and tells its executor."""

import logging
from collections.abc import Callable
from dataclasses import replace

from recipe_components.execution import SequentialExecutor
from recipe_components.execution.grouping import needs_each_alone
from recipe_components.models.device_memory import untaken_bytes
from recipe_components.schedule import StepScheduler
from recipe_components.swap.plan import Costs, Plan, one_at_a_time, with_spare_memory
from recipe_engine import BaseRecipe, Mesh, RecipeError, TrainingError
from recipe_engine.errors import first_line
from recipe_engine.mesh import DATA

log = logging.getLogger(__name__)

# By then reading is a small part of validation, and a larger group would only hold more of the data in memory.
_MOST_VALIDATED = 32


def largest_groups(run: BaseRecipe, mesh: Mesh, limit: int | None) -> tuple[int, int]:
    """Return how many micro-batches could go together in training and in validation, given memory enough."""
    if not isinstance(scheduler := run.step_scheduler, StepScheduler):
        return 1, 1
    in_step = scheduler.most_microbatches(mesh.size(*DATA))
    counts = [len(scheduler.validation_spans(slot, own)) for slot, own in run.validation_dataloaders.items()]
    validated = min(max(counts, default=1), _MOST_VALIDATED)
    return min(in_step, limit or in_step), min(validated, limit or validated)


def with_allowed_groups(plan: Plan, run: BaseRecipe, limit: int | None) -> Plan:
    """Ask for the `largest_groups`, unless a part of the run needs each micro-batch on its own."""
    if not isinstance(executor := run.executor, SequentialExecutor):
        return plan
    in_step, validated = largest_groups(run, run.mesh, limit)
    causes = [
        f"{run.callbacks.path_of(own)} has an around_microbatch, and does not declare `surrounds_groups = True`"
        for own in run.callbacks.members
        if needs_each_alone(own)
    ]
    if not executor.draws_apart:
        causes.append("an earlier version began this run, whose random draws follow that order")
    if in_step > 1 and causes:
        executor.grouping.give_up(True, causes[0])
    return replace(plan, together=1 if causes else in_step, validated_together=validated)


def within_free_memory(plan: Plan, run: BaseRecipe, find_costs: Callable[[], Costs]) -> Plan:
    """Size the groups of a run with no budget, which can also do without them."""
    try:
        costs = find_costs()
    except (RecipeError, TrainingError):
        raise
    except Exception as error:  # Such as from an objective that counts on `before_step`.
        log.info(f"swap: each micro-batch reads the model on its own, as measuring one failed: {first_line(error)}.")
        return one_at_a_time(plan)
    return with_spare_memory(untaken_bytes(run.mesh), plan, costs)


def start_groups(run: BaseRecipe, plan: Plan) -> Plan:
    """Set the executor's groups to the smallest that any rank has chosen."""
    together, validated = map(min, zip(*run.mesh.ranks.gather((plan.together, plan.validated_together)), strict=True))
    if isinstance(run.executor, SequentialExecutor):
        run.executor.grouping.most = {True: together, False: validated}
        run.executor.grouping.callbacks = run.callbacks.members
    return replace(plan, together=together, validated_together=validated)
