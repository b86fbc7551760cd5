"""Chooses the fastest settings that stay within a memory budget."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from recipe_components.swap.footprint import Footprint
from recipe_components.swap.store import Store, size_text
from recipe_components.swap.window import Window, slot_users


@dataclass(frozen=True)
class Plan:
    """The first `recomputed` blocks are run again in the backward pass."""

    prefetch: int
    resident: frozenset[int]
    resident_embeddings: bool
    recomputed: int
    offload_activations: bool


@dataclass(frozen=True)
class Costs:
    """The bytes of all that a plan can trade against each other.

    Attributes:
        fixed: What no plan changes: the program, the weights that stay, and their optimizer.
        gradients: Of swapped weights, on their way to the store.
        update: What updating one swapped weight needs.
        under_way: How many tensors that leave or come early the copy stream keeps on the device.
    """

    fixed: int
    blocks: list[int]
    embeddings: int
    gradients: int
    update: int
    footprint: Footprint
    under_way: int = 0

    def parts(self, plan: Plan) -> dict[str, int]:
        own, cut = self.footprint, plan.recomputed
        slots = slot_users(len(self.blocks), plan.prefetch, plan.resident)
        weights = sum(max(self.blocks[index] for index in users) for users in slots)
        parked = max(own.inputs) * (1 + self.under_way) if plan.offload_activations and cut else sum(own.inputs[:cut])
        kept = own.outside + parked + sum(own.saved[cut:])
        # When the recomputed blocks have their turn, the later ones have let go of what they kept.
        backward = max(kept, own.outside + parked + max(own.saved[:cut], default=0)) + own.in_block
        # On a copy stream, one more gradient is still leaving, and an update's values are there beside the next one's.
        gradients, update = (
            (self.gradients * 3 // 2, self.update * 2) if self.under_way else (self.gradients, self.update)
        )
        training = max(backward, kept + own.in_loss) + gradients
        return {
            "the program and what stays in memory": self.fixed,
            "swapped weights": weights + self.embeddings * plan.resident_embeddings,
            "computing": max(training, own.in_validation, update),
        }

    def peak(self, plan: Plan) -> int:
        return sum(self.parts(plan).values())


def leanest(asked: Plan, costs: Costs) -> Plan:
    return replace(asked, prefetch=0, recomputed=len(costs.blocks), offload_activations=True)


def best_within(budget: int, asked: Plan, costs: Costs) -> Plan:
    """From the leanest plan, take each gain that fits. What `asked` has is kept, but its prefetch is only a limit."""
    plan = leanest(asked, costs)
    for gains in _gains(asked, len(costs.blocks)):
        candidates = (replace(plan, **gain) for gain in gains)
        plan = next((candidate for candidate in candidates if costs.peak(candidate) <= budget), plan)
    return plan


def for_inference(room: int, asked: Plan, block_bytes: list[int]) -> Plan:
    """Fill the room with blocks. Every token needs every block, so each that stays saves a read for each token."""
    spare = max(room // max(*block_bytes, 1) - len(asked.resident), 0)
    prefetch, others = min(asked.prefetch, spare), sorted(set(range(len(block_bytes))) - asked.resident)
    return replace(asked, prefetch=prefetch, resident=asked.resident | set(others[: spare - prefetch]))


def described(plan: Plan, window: Window, store: Store, has_frozen_tables: bool) -> str:
    source = "host memory" if store.kind == "host" else "disk"
    facts = [
        f"{len(window.slots)} of {len(window.blocks)} blocks are in memory at a time ({size_text(window.nbytes)})",
        f"{len(plan.resident)} resident, prefetch {plan.prefetch}, the others from {source}",
        f"embeddings {'resident' if plan.resident_embeddings and has_frozen_tables else 'streamed'}",
        f"{plan.recomputed} blocks recomputed" + ", their inputs offloaded" * plan.offload_activations,
    ]
    return "; ".join(facts) + "."


def _gains(asked: Plan, count: int) -> Iterator[list[dict[str, Any]]]:
    """The kinds of gain by the time that they save, and within a kind the largest first."""
    yield [{"prefetch": min(asked.prefetch, 1)}]
    if not asked.offload_activations:
        yield [{"offload_activations": False, "recomputed": blocks} for blocks in range(asked.recomputed, count + 1)]
    yield [{"resident_embeddings": True}]
    yield [{"prefetch": depth} for depth in range(asked.prefetch, 1, -1)]
    # Spread out, so that reading goes on while they compute.
    yield [{"resident": asked.resident | {i * count // n for i in range(n)}} for n in range(count, 0, -1)]
