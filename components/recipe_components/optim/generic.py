"""Adam, with a choice of smaller forms for each of its moments."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from recipe_components.optim.adaptive import Adaptive, bumped, take_in
from recipe_components.optim.base import Group, Share
from recipe_components.optim.void import void_in_every_group
from recipe_components.optim.whole import Whole
from recipe_engine import OptionError, Recipe
from recipe_engine.mesh import local_part
from recipe_engine.rng import derive_seed


class GenericOptim(Adaptive):
    """Subset norms and subspace momentum. Vectors keep both moments in full, unless one is `none`.

    Args:
        lr: The learning rate.
        betas: With a second one of 1, squares are summed, as in AdaGrad.
        eps: Added to the root of the second moment.
        weight_decay: Each weight shrinks by this times `lr` in a step.
        correct_bias: As Adam does, also where a moment is `none`.
        momentum_type: `sm` keeps a matrix's momentum only in `rank` directions, and uses the gradient in the others.
        second_moment_type: `sn` keeps a sum of squares for each line of the long side, and `factored` those of both.
        correct_dim: For `sn`, means in place of sums.
        rank: How many directions `sm` keeps.
        proj_type: The directions of `sm`: the gradient's leading ones, its largest lines, or random lines.
        update_proj_gap: The steps after which they are chosen anew.
        automagic: A rate for each weight in place of `lr`, which then only scales the decay. It starts at `lr_bump`,
            and rises by that while the gradient keeps its sign.
        min_lr: The lowest that such a rate falls to.
        max_lr: The highest that it rises to.
        lr_bump: How far it rises in a step.
        lr_decrease_factor: How many bumps it falls by when the sign turns.
    """

    void_options = (
        void_in_every_group(
            "rank",
            "proj_type",
            "update_proj_gap",
            when=lambda group: group["momentum_type"] != "sm",
            reason="unless momentum_type is sm. Set that, or remove this.",
        ),
        void_in_every_group(
            "correct_dim",
            when=lambda group: group["second_moment_type"] != "sn",
            reason="unless second_moment_type is sn. Set that, or remove this.",
        ),
        void_in_every_group(
            "eps",
            when=lambda group: group["second_moment_type"] == "none",
            reason="when second_moment_type is none. Remove it.",
        ),
        void_in_every_group(
            "min_lr",
            "max_lr",
            "lr_bump",
            "lr_decrease_factor",
            when=lambda group: not group["automagic"],
            reason="without automagic. Set that too, or remove this.",
        ),
    )

    def __init__(
        self,
        params: Iterable[Any],
        seed: int = 0,
        lr: NonNegativeFloat = 1e-3,
        betas: tuple[Share, Annotated[float, Field(ge=0, le=1)]] = (0.9, 0.999),
        eps: PositiveFloat = 1e-6,
        weight_decay: NonNegativeFloat = 0.0,
        correct_bias: bool = True,
        momentum_type: Literal["ema", "sm", "none"] = "ema",
        second_moment_type: Literal["ema", "sn", "factored", "none"] = "ema",
        correct_dim: bool = False,
        rank: PositiveInt = 128,
        proj_type: Literal["svd", "topk", "uniform"] = "svd",
        update_proj_gap: PositiveInt = 200,
        automagic: bool = False,
        min_lr: PositiveFloat = 1e-7,
        max_lr: PositiveFloat = 1e-3,
        lr_bump: PositiveFloat = 1e-6,
        lr_decrease_factor: PositiveFloat = 1.0,
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"correct_bias": correct_bias, "second_moment_type": second_moment_type, "correct_dim": correct_dim}
        defaults |= {"momentum_type": momentum_type, "rank": rank, "proj_type": proj_type}
        defaults |= {"update_proj_gap": update_proj_gap, "automagic": automagic, "min_lr": min_lr, "max_lr": max_lr}
        super().__init__(params, defaults | {"lr_bump": lr_bump, "lr_decrease_factor": lr_decrease_factor})
        self.seed = seed

    def change(self, parameter: Tensor, gradient: Tensor, group: Group) -> Tensor:
        state, (first, second) = self.state[parameter], group["betas"]
        step = state["step"] = state.get("step", 0) + 1
        rate = self._own_rates(parameter, gradient, group) if group["automagic"] else group["lr"]
        if group["correct_bias"]:  # A plain sum of squares has no bias.
            rate = rate * math.sqrt(1 - second**step if second < 1 else 1) / (1 - first**step)
        direction = self._numerator(parameter, gradient, group) / self._denominator(parameter, gradient, group)
        return direction.mul_(-rate).sub_(local_part(parameter), alpha=group["lr"] * group["weight_decay"])

    def _numerator(self, parameter: Tensor, gradient: Tensor, group: Group) -> Tensor:
        state, decay = self.state[parameter], group["betas"][0]
        if group["momentum_type"] == "none" or not decay:
            return gradient
        if group["momentum_type"] == "ema" or parameter.ndim != 2:
            return take_in(self.per_weight(parameter, "momentum"), gradient, decay)
        whole = Whole(parameter)
        turned = _turned(whole.sum(gradient, []), parameter, group)
        is_renewed = state["step"] > 1 and state["step"] % group["update_proj_gap"] == 0
        if is_renewed or "directions" not in state:
            state["directions"] = self._directions(turned, group, state["step"]).flatten()
        # The signs of singular vectors are arbitrary, so there the old momentum means nothing even for this step.
        if is_renewed and group["proj_type"] == "svd":
            state.pop("reduced", None)
        reduced = _reduced(turned, state["directions"])
        outside = self.running(parameter, "reduced", reduced, decay) - reduced
        if is_renewed and group["proj_type"] != "svd":
            state["reduced"].zero_()
        return gradient + whole.own(_expanded(outside, state["directions"], parameter, group))

    def _directions(self, turned: Tensor, group: Group, step: int) -> Tensor:
        """Columns that are orthonormal, or the numbers of rows."""
        rank = min(group["rank"], *turned.shape)
        if group["proj_type"] == "svd":
            return torch.linalg.svd(turned, full_matrices=False).U[:, :rank]
        if group["proj_type"] == "topk":
            return turned.square().sum(1).topk(rank).indices
        generator = torch.Generator().manual_seed(derive_seed(self.seed, step, tuple(turned.shape)))
        return torch.randperm(len(turned), generator=generator)[:rank].to(turned.device)

    def _denominator(self, parameter: Tensor, gradient: Tensor, group: Group) -> Tensor | float:
        kind, decay = group["second_moment_type"], group["betas"][1]
        if kind == "none" or not decay:
            return 1.0
        if kind == "ema" or parameter.ndim < 2:
            root = take_in(self.per_weight(parameter, "variance"), gradient.square(), decay).sqrt()
        elif kind == "factored":
            root = self.factored_root(parameter, gradient.square(), decay)
        else:
            whole, short = Whole(parameter), -1 if parameter.shape[-2] >= parameter.shape[-1] else -2
            sums = whole.sum(gradient.square(), [short]) / (parameter.shape[short] if group["correct_dim"] else 1)
            root = whole.own(self.running(parameter, "lines", sums, decay).sqrt())
        return root.add_(group["eps"])

    def _own_rates(self, parameter: Tensor, gradient: Tensor, group: Group) -> Tensor:
        state, is_positive = self.state[parameter], gradient > 0
        if "reduced" in state:
            reduced = state["reduced"].view(min(group["rank"], *parameter.shape), -1)
            agrees = is_positive == Whole(parameter).own(_expanded(reduced, state["directions"], parameter, group) > 0)
        elif "momentum" in state:
            agrees = is_positive == (local_part(state["momentum"]) > 0)
        elif group["momentum_type"] != "none" and group["betas"][0]:
            agrees = is_positive
        else:
            was_positive = self.per_weight(parameter, "was_positive", torch.bool, True)
            agrees = is_positive == was_positive
            was_positive.copy_(is_positive)
        rates = bumped(self.per_weight(parameter, "rates", first=group["lr_bump"]), agrees, group)
        self.note_rates(parameter, rates)
        return rates

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if options["min_lr"] > options["max_lr"]:
            yield OptionError("min_lr", "is above max_lr. Lower it.")


def _turned(matrix: Tensor, parameter: Tensor, group: Group) -> Tensor:
    """Turn a matrix so that its rows are reduced: the short side for singular vectors, else the long one."""
    is_tall = parameter.shape[0] >= parameter.shape[1]
    return matrix.T if is_tall == (group["proj_type"] == "svd") else matrix


def _reduced(turned: Tensor, directions: Tensor) -> Tensor:
    return directions.view(len(turned), -1).T @ turned if directions.is_floating_point() else turned[directions]


def _expanded(reduced: Tensor, directions: Tensor, parameter: Tensor, group: Group) -> Tensor:
    if directions.is_floating_point():
        return _turned(directions.view(-1, len(reduced)) @ reduced, parameter, group)
    rows = reduced.new_zeros(max(parameter.shape), reduced.shape[1]).index_copy_(0, directions, reduced)
    return _turned(rows, parameter, group)
