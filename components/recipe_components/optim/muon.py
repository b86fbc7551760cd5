"""Muon, and the two optimizers that change what goes into its orthogonalizer or what is made of the result."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from recipe_components.optim.base import Group, Share
from recipe_components.optim.orthogonalizers import Orthogonalizer, orthogonalized
from recipe_components.optim.orthonormal import Orthonormal
from recipe_components.optim.owners import Solved
from recipe_components.optim.void import void_in_every_group

Precision = Literal["auto", "half", "float32"]


class Muon(Orthonormal):
    """Step each hidden matrix along its orthogonalized momentum.

    Args:
        momentum: The share of it that is kept at each step.
        nesterov: Orthogonalize the momentum of the step to come.
        orthogonalizer: The polynomial. `gram` works on the short side, which is quicker for a matrix far from square.
        precision: That of its arithmetic. By default 16 bits on a GPU, and fp32 on a CPU, where that is mostly faster.
        options: Those of `Orthonormal`.
    """

    void_options = (
        void_in_every_group(
            "nesterov", when=lambda group: not group["momentum"], reason="when momentum is 0. Set that, or remove this."
        ),
    )

    def __init__(
        self,
        params: Iterable[Any],
        momentum: Share = 0.95,
        nesterov: bool = True,
        orthogonalizer: Orthogonalizer = "polar_express",
        precision: Precision = "auto",
        **options: Any,
    ) -> None:
        own = {"momentum": momentum, "nesterov": nesterov, "orthogonalizer": orthogonalizer, "precision": precision}
        self.own_options = {**self.own_options, **own}
        super().__init__(params, **options)

    def advance(self, momentum: Tensor, gradient: Tensor, group: Group) -> Tensor:
        momentum.mul_(group["momentum"]).add_(gradient)
        return gradient.add(momentum, alpha=group["momentum"]) if group["nesterov"] else momentum

    def solve(self, matrices: Tensor, kept: list[Tensor], group: Group, step: int) -> Solved:
        return Solved([_orthogonalized(matrices, group)], [])


class NorMuon(Muon):
    """Muon, with each row of the update divided by its own running size, and the whole kept as large as it was.

    Args:
        muon_beta2: How slowly the rows' sizes change.
        options: Those of `Muon`.
    """

    def __init__(self, params: Iterable[Any], muon_beta2: Share = 0.95, **options: Any) -> None:
        self.own_options = {"muon_beta2": muon_beta2}
        super().__init__(params, **options)

    def first_kept(self, shape: torch.Size, group: Group) -> list[Tensor]:
        return [torch.zeros(shape[:2])]

    def solve(self, matrices: Tensor, kept: list[Tensor], group: Group, step: int) -> Solved:
        update = _orthogonalized(matrices, group)
        sizes = kept[0].lerp(update.square().mean(2), 1 - group["muon_beta2"])
        evened = update / (sizes.sqrt()[..., None] + 1e-8)
        before, after = (torch.linalg.vector_norm(item, dim=(1, 2), keepdim=True) for item in (update, evened))
        return Solved([evened * (before / after.clamp(min=1e-8))], [sizes])


class Dion2(Orthonormal):
    """Orthogonalize only the momentum's largest rows, or columns if those are fewer. The rest wait their turn.

    Args:
        fraction: The share of them that is taken at each step.
        ef_decay: What the momentum of those is then multiplied by.
        orthogonalizer: As in `Muon`.
        precision: As in `Muon`.
        options: Those of `Orthonormal`.
    """

    dense_results = 2

    def __init__(
        self,
        params: Iterable[Any],
        fraction: Annotated[float, Field(gt=0, le=1)] = 0.25,
        ef_decay: Share = 0.95,
        orthogonalizer: Orthogonalizer = "polar_express",
        precision: Precision = "auto",
        **options: Any,
    ) -> None:
        own = {"fraction": fraction, "ef_decay": ef_decay}
        self.own_options = own | {"orthogonalizer": orthogonalizer, "precision": precision}
        super().__init__(params, **options)

    def solve(self, matrices: Tensor, kept: list[Tensor], group: Group, step: int) -> Solved:
        is_tall = matrices.shape[1] > matrices.shape[2]
        wide = matrices.mT if is_tall else matrices
        count = max(math.ceil(round(group["fraction"] * wide.shape[1], 9)), 1)
        rows = wide.abs().sum(2).topk(count).indices.sort().values[..., None].expand(-1, -1, wide.shape[2])
        taken = wide.gather(1, rows)
        update = torch.zeros_like(wide).scatter_(1, rows, _orthogonalized(taken, group))
        left = wide.scatter(1, rows, taken * group["ef_decay"])
        return Solved([update.mT, left.mT] if is_tall else [update, left], [])


def _orthogonalized(matrices: Tensor, group: Group) -> Tensor:
    in_16_bits = group["precision"] == "half" or (group["precision"] == "auto" and matrices.is_cuda)
    return orthogonalized(matrices, group["orthogonalizer"], in_16_bits, group["eps"])
