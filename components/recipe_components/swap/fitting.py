"""Settles a run's plan before step 1, within its budget or else within the memory that is free."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import nn

from recipe_components.schedule.steps import auto_size_of
from recipe_components.swap.budget import TO_FIT_BUDGET, Budget, find_costs
from recipe_components.swap.parts import PartReader
from recipe_components.swap.placeholders import Source
from recipe_components.swap.plan import Plan
from recipe_components.swap.together import start_groups, with_allowed_groups, within_free_memory
from recipe_engine import BaseRecipe


def settled_plan(
    asked: Plan,
    run: BaseRecipe,
    budget: Budget | None,
    blocks: Sequence[nn.Module],
    parts: PartReader,
    frozen_tables: Sequence[Source],
    most_together: int | None,
) -> Plan:
    costs = partial(find_costs, run, blocks, parts.window, frozen_tables, {})
    if auto := auto_size_of(run):
        auto.choose(run, run.mesh, {})
    if budget and budget.is_too_small(asked, costs()):
        parts.take_over()
        # Last, since it alone changes the order of summation.
        while auto and budget.is_too_small(asked, costs()) and auto.halve(TO_FIT_BUDGET):
            pass
    plan = with_allowed_groups(replace(asked, by_parts=parts.is_on), run, most_together)
    if budget:
        plan = budget.plan(plan, costs())
    elif max(plan.together, plan.validated_together) > 1:
        plan = within_free_memory(plan, run, costs)
    return start_groups(run, plan)
