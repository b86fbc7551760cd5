"""Dion: a low-rank orthonormal update, from one step of power iteration that goes on where the last one ended."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from recipe_components.optim.base import Group, Share
from recipe_components.optim.orthonormal import Orthonormal, shape_as_matrices
from recipe_components.optim.owners import Solved
from recipe_components.optim.void import void_in_every_group
from recipe_components.parallel.gradient_sum import GradientSum
from recipe_components.parallel.wire import BYTES_SENT, wire_among_replicas
from recipe_engine import Mesh
from recipe_engine.config.traits import OWN_SYNC
from recipe_engine.rng import derive_seed

_SKETCH_ROWS_ROUNDED_TO = 128
_MOST_DEVIATION = 1e-3


class Dion(Orthonormal):
    """Step along the momentum's leading directions, and leave in it what that step has not used.

    Args:
        momentum: The share of those directions that stays in it.
        rank_fraction: Their number, as a share of the matrix's short side.
        rank_multiple_of: That number is rounded up to a multiple of this.
        simple_rank: In place of those two, the simple form: this many directions, always on the side of the inputs.
        power_iters: Iterations in each step.
        qr_method: Householder's, Cholesky's, or Cholesky's after a random sketch. All give the same update: a matrix
            for which a quick one fails gets the first.
        cqr_warmup_steps: How long `cqr` is `rcqr`, while the directions settle.
        rcqr_oversample: The sketch's rows for each direction.
        replicate_mesh_grad_sync: Have replicas exchange two thin factors of each matrix in place of its gradient,
            where those are smaller. The update stays the same.
        options: Those of `Orthonormal`.
    """

    dense_results = 2
    free_on_resume = ("replicate_mesh_grad_sync",)
    void_options = (
        void_in_every_group(
            "rank_fraction",
            "rank_multiple_of",
            when=lambda group: group["simple_rank"],
            reason="when simple_rank is set. Remove one of the two.",
        ),
        void_in_every_group(
            "cqr_warmup_steps",
            when=lambda group: group["qr_method"] != "cqr",
            reason="unless qr_method is cqr. Set that, or remove this.",
        ),
        void_in_every_group(
            "rcqr_oversample",
            when=lambda group: group["qr_method"] == "qr",
            reason="when qr_method is qr, which takes no sketch. Remove it.",
        ),
    )

    def __init__(
        self,
        params: Iterable[Any],
        mesh: Mesh | None = None,
        seed: int = 0,
        momentum: Share = 0.95,
        rank_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0,
        rank_multiple_of: PositiveInt = 1,
        simple_rank: PositiveInt | None = None,
        power_iters: PositiveInt = 1,
        qr_method: Literal["qr", "cqr", "rcqr"] = "rcqr",
        cqr_warmup_steps: NonNegativeInt = 150,
        rcqr_oversample: Annotated[float, Field(ge=1)] = 1.25,
        replicate_mesh_grad_sync: bool = False,
        **options: Any,
    ) -> None:
        self.seed = seed
        self.own_options = {
            "momentum": momentum,
            "rank_fraction": rank_fraction,
            "rank_multiple_of": rank_multiple_of,
            "simple_rank": simple_rank,
            "power_iters": power_iters,
            "qr_method": qr_method,
            "cqr_warmup_steps": cqr_warmup_steps,
            "rcqr_oversample": rcqr_oversample,
        }
        super().__init__(params, mesh=mesh, **options)
        self.wire = wire_among_replicas(mesh) if replicate_mesh_grad_sync else None

    @staticmethod
    def provides(options: Mapping[str, Any]) -> tuple[str, ...]:
        return (OWN_SYNC,) if options["replicate_mesh_grad_sync"] else ()

    def update(self) -> None:
        if self.wire:
            averaging, thin, dense = GradientSum(self.wire, self.wire.size), list[Tensor](), list[Tensor]()
            for parameter, group in self.members():
                is_thin = group["is_hidden"] and _has_thin_factors(shape_as_matrices(parameter, group), group)
                (thin if is_thin else dense).append(parameter)
            list(averaging.used_by_any(thin))
            averaging.carry_out(dense)
        super().update()

    def take_figures(self) -> dict[str, int]:
        return {BYTES_SENT: self.wire.take_count()} if self.wire else {}

    def first_kept(self, shape: torch.Size, group: Group) -> list[Tensor]:
        count, rows, columns = shape
        return [self._drawn(0, count, columns if group["simple_rank"] else min(rows, columns), _rank(shape, group))]

    def solve(self, matrices: Tensor, kept: list[Tensor], group: Group, step: int) -> Solved:
        is_turned = matrices.shape[1] < matrices.shape[2] and not group["simple_rank"]
        momentum = matrices.mT if is_turned else matrices
        right = before = kept[0].view(len(momentum), momentum.shape[2], -1)
        # Each replica then has a momentum of its own. All that is taken from it is linear, so only their mean counts.
        mean = self.wire.mean if self.wire and _has_thin_factors(matrices.shape, group) else lambda product: product
        for _ in range(group["power_iters"]):
            columns = mean(momentum @ right)
            left = self._basis(columns, group, step).nan_to_num(0)
            right = mean(momentum.mT @ left).nan_to_num(0)
        # With no momentum the weight only decays, and the directions are kept for when there is some.
        is_moving = columns.flatten(1).any(1)[:, None, None]
        left, right = left * is_moving, torch.where(is_moving, right, before)
        remaining = torch.baddbmm(momentum, left, right.mT, alpha=group["momentum"] - 1)
        right = right / (torch.linalg.vector_norm(right, dim=1, keepdim=True) + group["eps"])
        update = left @ right.mT
        return Solved([update.mT, remaining.mT] if is_turned else [update, remaining], [right])

    def _to_keep(self, item: Tensor) -> Tensor:
        return item.to(self.state_dtype, copy=True)

    def _basis(self, columns: Tensor, group: Group, step: int) -> Tensor:
        _, length, rank = columns.shape
        is_sketched = group["qr_method"] == "rcqr" or step <= group["cqr_warmup_steps"]
        if group["qr_method"] == "qr" or length == rank:
            return torch.linalg.qr(columns).Q
        basis = columns
        if is_sketched:
            rows = _SKETCH_ROWS_ROUNDED_TO * math.ceil(group["rcqr_oversample"] * rank / _SKETCH_ROWS_ROUNDED_TO)
            sketch = self._drawn(step, rows, length).to(columns.device) / math.sqrt(rows)
            basis = _divided(basis, torch.linalg.qr(sketch @ columns, mode="r").R)
        basis = _divided(basis, torch.linalg.cholesky_ex(basis.mT @ basis, upper=True).L)
        # Both go wrong in silence when the momentum has fewer directions than are asked for.
        deviation = (basis.mT @ basis - torch.eye(rank, device=basis.device)).abs().amax((1, 2))
        if (has_failed := ~(deviation < _MOST_DEVIATION)).any():
            basis[has_failed] = torch.linalg.qr(columns[has_failed]).Q
        return basis

    def _drawn(self, step: int, *shape: int) -> Tensor:
        """The same on every rank and after every restart."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(self.seed, step, shape)))


def _rank(shape: torch.Size, group: Group) -> int:
    short, multiple = min(shape[1:]), group["rank_multiple_of"]
    return min(group["simple_rank"] or multiple * math.ceil(round(group["rank_fraction"] * short / multiple, 9)), short)


def _has_thin_factors(shape: torch.Size, group: Group) -> bool:
    return sum(shape[1:]) * _rank(shape, group) < math.prod(shape[1:])


def _divided(columns: Tensor, triangle: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(triangle, columns, upper=True, left=False)
