"""Schedules of the learning rate and the weight decay."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.optim import Optimizer

from recipe_engine import BaseRecipe, Callback, OptionError, Recipe, Void

log = logging.getLogger(__name__)

# What is left of the rate above its floor, by how far the decay has come.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class ConstantLR:
    """Leaves the optimizer's rate alone. It stands in when a recipe has no `lr_scheduler`."""

    def step(self) -> None:
        return None


class LRSchedule(Callback):
    """A linear warmup to the optimizer's rate, then a decay. Every parameter group follows in proportion.

    The last warmup step has the full rate. A decay reaches `min_lr` just after its last step, so no step is wasted.

    Args:
        lr_decay_style: `wsd` holds the rate, and decays only over the last `wsd_decay_steps`.
        lr_warmup_steps: The length of the warmup.
        lr_warmup_ratio: The same as a fraction of the run, rounded up.
        max_warmup_steps: The most steps that such a fraction gives.
        init_lr: The rate that the warmup rises from.
        min_lr: The rate that the decay falls to.
        lr_decay_steps: The step at which the decay ends. By default, the run's last.
        wsd_decay_steps: By default, a tenth of `lr_decay_steps`.
        lr_wsd_decay_style: The shape of `wsd`'s decay. Linear by default.
        end_wd: Move the weight decay to this. A group without decay stays so, and the others follow in proportion.
        start_wd: Where it starts. By default, at the optimizer's.
        wd_incr_steps: How many steps that takes. By default, all.
        wd_incr_style: Its shape. Linear by default.
    """

    void_options = (
        Void(
            "init_lr",
            when=lambda options, recipe: not (options["lr_warmup_steps"] or options["lr_warmup_ratio"]),
            reason="without a warmup. Set lr_warmup_steps, or remove this.",
        ),
    )

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "wsd"] = "cosine",
        lr_warmup_steps: NonNegativeInt | None = None,
        lr_warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None,
        max_warmup_steps: PositiveInt | None = None,
        init_lr: NonNegativeFloat = 0.0,
        min_lr: NonNegativeFloat = 0.0,
        lr_decay_steps: PositiveInt | None = None,
        wsd_decay_steps: PositiveInt | None = None,
        lr_wsd_decay_style: Literal["linear", "cosine"] | None = None,
        end_wd: NonNegativeFloat | None = None,
        start_wd: NonNegativeFloat | None = None,
        wd_incr_steps: PositiveInt | None = None,
        wd_incr_style: Literal["linear", "cosine"] | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.style = lr_decay_style
        self.warmup = lr_warmup_steps or math.ceil(round((lr_warmup_ratio or 0) * total_steps, 9))
        self.warmup = min(self.warmup, max_warmup_steps or self.warmup)
        self.decay_end = lr_decay_steps or total_steps
        self.decay_start = self.warmup
        self.shape = _SHAPES.get(lr_wsd_decay_style or lr_decay_style, _SHAPES["linear"])
        if lr_decay_style == "wsd":
            self.decay_start = max(self.warmup, self.decay_end - (wsd_decay_steps or math.ceil(self.decay_end / 10)))
        if any(group.get("lr") is None for group in optimizer.param_groups):
            raise OptionError("", "has no rate to set, because this optimizer has none. Use --lr_scheduler null.")
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]
        peak = float(getattr(optimizer, "defaults", {}).get("lr", self.peaks[0]))
        for option, rate in (("init_lr", init_lr), ("min_lr", min_lr)):
            if rate > peak:
                raise OptionError(option, f"is {rate}, above the optimizer's lr of {peak}. Lower it.")
        self.start, self.floor = (init_lr / peak, min_lr / peak) if peak else (0.0, 0.0)
        if self.warmup > total_steps:
            log.warning(f"The warmup ({self.warmup} steps) is longer than the run ({total_steps}), so lr never peaks.")
        self.decay = None
        if end_wd is not None:
            self.decay = _WeightDecay(
                optimizer, start_wd, end_wd, wd_incr_steps or total_steps, wd_incr_style or "linear"
            )
        self.load_state_dict({"steps_taken": 0})

    def before_step(self, run: BaseRecipe) -> None:
        if self.decay:
            run.metrics.record({"schedule/weight_decay": self.decay.after(self.steps_taken)})

    def factor(self, step: int) -> float:
        """The share of the peak rate that a step (from 1) uses."""
        if step <= self.warmup:
            return self.start + (1 - self.start) * step / self.warmup
        if self.style == "constant":
            return 1.0
        if step > self.decay_end:
            return self.floor
        if self.style == "inverse-square-root":
            return max(self.floor, math.sqrt(max(self.warmup, 1) / step))
        progress = max(step - 1 - self.decay_start, 0) / (self.decay_end - self.decay_start)
        return self.floor + (1 - self.floor) * self.shape(progress)

    def step(self) -> None:
        self.load_state_dict({"steps_taken": self.steps_taken + 1})

    def state_dict(self) -> dict[str, int]:
        return {"steps_taken": self.steps_taken}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.steps_taken: int = state["steps_taken"]
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            rate = peak * self.factor(self.steps_taken + 1)
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        if self.decay:
            self.decay.set_for(self.steps_taken)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        style = options["lr_decay_style"]
        if options["lr_warmup_steps"] is not None and options["lr_warmup_ratio"] is not None:
            yield OptionError("lr_warmup_ratio", "and lr_warmup_steps are both set. Set one of them to null.")
        if options["max_warmup_steps"] and options["lr_warmup_ratio"] is None:
            yield OptionError("max_warmup_steps", "has no effect without lr_warmup_ratio. Remove it.")
        unused = [] if style == "wsd" else ["wsd_decay_steps", "lr_wsd_decay_style"]
        for option in [*unused, "min_lr", "lr_decay_steps"] if style == "constant" else unused:
            if options[option]:
                yield OptionError(option, f"has no effect when lr_decay_style is {style}. Remove it.")
        for option in ("start_wd", "wd_incr_steps", "wd_incr_style") if options["end_wd"] is None else ():
            if options[option] is not None:
                yield OptionError(option, "has no effect without end_wd. Set that too, or remove this.")


class _WeightDecay:
    def __init__(self, optimizer: Optimizer, start: float | None, end: float, steps: int, style: str) -> None:
        if not (usual := getattr(optimizer, "defaults", {}).get("weight_decay")):
            raise OptionError("end_wd", "scales the optimizer's weight_decay, and that is 0. Set it above 0.")
        self.optimizer = optimizer
        self.shares = [group["weight_decay"] / usual for group in optimizer.param_groups]
        self.start, self.end, self.steps, self.shape = usual if start is None else start, end, steps, _SHAPES[style]

    def after(self, steps_taken: int) -> float:
        return self.end + (self.start - self.end) * self.shape(min(steps_taken / self.steps, 1))

    def set_for(self, steps_taken: int) -> None:
        for group, share in zip(self.optimizer.param_groups, self.shares, strict=True):
            group["weight_decay"] = share * self.after(steps_taken)
