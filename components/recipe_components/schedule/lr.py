"""Learning-rate schedules."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.optim import Optimizer

from recipe_engine.config.spec import Recipe
from recipe_engine.errors import OptionError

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


class LRSchedule:
    """A linear warmup to the optimizer's rate, then a decay. Every parameter group follows in proportion.

    The last warmup step has the full rate. A decay reaches `min_lr` just after its last step, so no step is wasted.

    Args:
        lr_decay_style: `wsd` holds the rate, and decays only over the last `wsd_decay_steps`.
        lr_warmup_steps: The length of the warmup.
        lr_warmup_ratio: The same as a fraction of the run, rounded up.
        init_lr: The rate that the warmup rises from.
        min_lr: The rate that the decay falls to.
        lr_decay_steps: The step at which the decay ends. By default, the run's last.
        wsd_decay_steps: By default, a tenth of `lr_decay_steps`.
        lr_wsd_decay_style: The shape of `wsd`'s decay. Linear by default.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "wsd"] = "cosine",
        lr_warmup_steps: NonNegativeInt | None = None,
        lr_warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None,
        init_lr: NonNegativeFloat = 0.0,
        min_lr: NonNegativeFloat = 0.0,
        lr_decay_steps: PositiveInt | None = None,
        wsd_decay_steps: PositiveInt | None = None,
        lr_wsd_decay_style: Literal["linear", "cosine"] | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.style = lr_decay_style
        self.warmup = lr_warmup_steps or math.ceil(round((lr_warmup_ratio or 0) * total_steps, 9))
        self.decay_end = lr_decay_steps or total_steps
        self.decay_start = self.warmup
        self.shape = _SHAPES.get(lr_wsd_decay_style or lr_decay_style, _SHAPES["linear"])
        if lr_decay_style == "wsd":
            self.decay_start = max(self.warmup, self.decay_end - (wsd_decay_steps or math.ceil(self.decay_end / 10)))
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]
        peak = float(getattr(optimizer, "defaults", {}).get("lr", self.peaks[0]))
        for option, rate in (("init_lr", init_lr), ("min_lr", min_lr)):
            if rate > peak:
                raise OptionError(option, f"is {rate}, above the optimizer's lr of {peak}. Lower it.")
        self.start, self.floor = (init_lr / peak, min_lr / peak) if peak else (0.0, 0.0)
        if self.warmup > total_steps:
            log.warning(f"The warmup ({self.warmup} steps) is longer than the run ({total_steps}), so lr never peaks.")
        self.load_state_dict({"steps_taken": 0})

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

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        style = options["lr_decay_style"]
        if options["lr_warmup_steps"] is not None and options["lr_warmup_ratio"] is not None:
            yield OptionError("lr_warmup_ratio", "and lr_warmup_steps are both set. Set one of them to null.")
        unused = [] if style == "wsd" else ["wsd_decay_steps", "lr_wsd_decay_style"]
        for option in [*unused, "min_lr", "lr_decay_steps"] if style == "constant" else unused:
            if options[option]:
                yield OptionError(option, f"has no effect when lr_decay_style is {style}. Remove it.")
