"""Holds a run to `swap.memory`."""

import logging
import math
import resource
from collections.abc import Sequence

import psutil
import torch
from torch import Tensor, nn

from recipe_components.models.heap import trim_heap
from recipe_components.models.placement import is_offloaded
from recipe_components.swap.footprint import measure
from recipe_components.swap.plan import Costs, Plan, best_within, leanest
from recipe_components.swap.stand_ins import Source
from recipe_components.swap.store import size_text
from recipe_components.swap.updates import StoredUpdates, state_per_weight
from recipe_components.swap.window import Window
from recipe_engine.errors import ABOUT_ONE_RANK, OptionError
from recipe_engine.recipe import BaseRecipe

log = logging.getLogger(__name__)

# For code that the backward pass and saving are yet to load, and for the buffers of matmul libraries.
_RESERVE_BYTES = 32 * 2**20
# A GPU's allocator holds freed memory in sizes that do not always fit the next tensor.
_GPU_SHARE = 0.9
# The process's own size varies a little, and the budget that a refusal names must work the next time.
_VARIATION_BYTES = 16 * 2**20


class Budget:
    def __init__(self, nbytes: int, run: BaseRecipe) -> None:
        self.nbytes = nbytes
        self.run = run
        self.share = 1.0 if run.mesh.device.type == "cpu" else _GPU_SHARE
        self.is_overrun_reported = False

    def find_costs(
        self, blocks: Sequence[nn.Module], window: Window, tables: Sequence[Source], updates: StoredUpdates | None
    ) -> Costs:
        run = self.run
        footprint = measure(run, blocks, [slot.buffer for slot in window.slots])
        trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
        staying = [parameter for parameter in trained if not is_offloaded(parameter)]
        restored = [item for parameter in staying for item in run.optimizer.state.get(parameter, {}).values()]
        to_come = sum(parameter.nbytes for parameter in staying) * (1 + state_per_weight(run.optimizer))
        to_come -= sum(item.nbytes for item in restored if isinstance(item, Tensor))
        in_blocks = [weight.parameter for block in window.blocks for weight in block.weights]
        # A head's gradient waits through the backward pass for that of the embedding that it is tied to.
        in_tables = 2 * max((item.nbytes for item in set(trained) - set(in_blocks)), default=0)
        return Costs(
            fixed=round(_in_use(run.mesh.device) - window.nbytes + to_come + _RESERVE_BYTES),
            blocks=[block.nbytes for block in window.blocks],
            embeddings=sum(table.stored.nbytes for table in tables),
            gradients=in_tables + 2 * max((item.nbytes for item in in_blocks if item.requires_grad), default=0),
            update=updates.working_bytes() if updates else 0,
            footprint=footprint,
        )

    def plan(self, asked: Plan, costs: Costs) -> Plan:
        lean, tokens = leanest(asked, costs), costs.footprint.tokens
        batch = f"a micro-batch of {tokens:,} tokens" if tokens else "the next micro-batch"
        if costs.peak(lean) > self.nbytes * self.share:
            smallest = math.ceil((costs.peak(lean) / self.share + _VARIATION_BYTES) / 2**30 * 100) / 100
            raise OptionError(
                "memory",
                f"is {size_text(self.nbytes)}, and the smallest that can work is {smallest:.2f}GiB "
                f"({_listed(costs, lean)}, for {batch}). Raise it, or lower step_scheduler.local_batch_size, "
                "dataset.max_length, peft.rank or the number of resident blocks.",
            )
        plan = best_within(round(self.nbytes * self.share), asked, costs)
        expected = f"{size_text(costs.peak(plan))} of {size_text(self.nbytes)}"
        log.info(f"swap: the plan needs {expected} for {batch}: {_listed(costs, plan)}.")
        return plan

    def check(self) -> None:
        """The plan is an estimate. Ending the run would lose more than going on does."""
        peak = self.run.mesh.peak_memory_gib() * 2**30
        if peak > self.nbytes and not self.is_overrun_reported:
            self.is_overrun_reported = True
            log.warning(
                f"swap: memory has peaked at {size_text(peak)}, over swap.memory ({size_text(self.nbytes)}). "
                "The run goes on. To stay within a limit, ask for that much less.",
                extra=ABOUT_ONE_RANK,
            )


def _listed(costs: Costs, plan: Plan) -> str:
    return ", ".join(f"{size_text(nbytes)} for {name}" for name, nbytes in costs.parts(plan).items())


def _in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    trim_heap()
    memory = psutil.Process().memory_info()
    # That limit also counts pages that were never touched.
    is_limited = resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
    return max(memory.rss, getattr(memory, "data", 0) * is_limited)
