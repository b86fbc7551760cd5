"""Updates each weight during the backward pass, so that the gradients are never all in memory."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

from recipe_components.optim.per_parameter import PerParameter
from recipe_components.optim.wrapping import OptimizerMaker
from recipe_components.traits import STEPS_EACH_MICROBATCH
from recipe_engine import BaseRecipe, Callback, Mesh, OptionError, Recipe, TrainingError
from recipe_engine.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

_DECAY_OF_AN_AVERAGE = re.compile(r"(\w+_)?(betas|beta\d?|momentum)")
_NO_FP16 = "uses each gradient at once, so it cannot take an overflow in fp16 back. Set precision to bf16 or fp32."


class GradientRelease(PerParameter, Callback):
    """Step a parameter as soon as a micro-batch has its gradient, and free that.

    With one micro-batch a step, this is the usual step without clipping. With more, each is a step of its own, and
    every beta and momentum is their number's root of what the recipe says.

    Args:
        inner: The optimizer, as a `_partial_` node.
    """

    def __init__(self, params: Iterable[Any], inner: OptimizerMaker, mesh: Mesh | None = None) -> None:
        if mesh and mesh.precision == "fp16":
            raise OptionError("", _NO_FP16)
        super().__init__(params, inner)
        self.micro_batches = 1
        # The order of the gradients in this backward pass, and which followed which in the last one.
        self.released: list[torch.Tensor] = []
        self.following: dict[torch.Tensor, torch.Tensor] = {}
        self.norms: list[torch.Tensor] = []

    @staticmethod
    def provides(options: Mapping[str, Any]) -> tuple[str, ...]:
        return *PerParameter.provides(options), STEPS_EACH_MICROBATCH

    def before_step(self, run: BaseRecipe) -> None:
        scheduler: Any = run.step_scheduler
        self.micro_batches = math.ceil(scheduler.batch_size / scheduler.local_batch_size)

    @contextmanager
    def around_microbatch(self, run: BaseRecipe, is_last: bool) -> Iterator[None]:
        """Hook in only here, because other backward passes, such as swap's trials, must change nothing."""
        hooks = [parameter.register_post_accumulate_grad_hook(self._release) for parameter in self.optimizers]
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise TrainingError(
                "Memory ran out, and under gradient release a step cannot be taken again in smaller parts. "
                "Lower step_scheduler.local_batch_size. Checkpoints are untouched."
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
            self.following, self.released = dict(pairwise(self.released)), []

    @torch.no_grad()
    def _release(self, parameter: Any) -> None:
        self.released.append(parameter)
        for coming in (parameter, self.following.get(parameter, parameter)):
            self.expect(coming)
        self.norms.append(torch.linalg.vector_norm(parameter.grad, dtype=torch.float32))
        is_finite = self.norms[-1].isfinite()
        if not parameter.is_cpu:
            # To ask would be to wait for the device. So the state takes in a gradient of zero, and the weight stays.
            before = parameter.clone()
            parameter.grad.masked_fill_(~is_finite, 0)
            self._update_for_micro_batch(parameter)
            torch.where(is_finite, parameter, before, out=parameter.data)
        elif is_finite:
            self._update_for_micro_batch(parameter)
        parameter.grad = None

    def _update_for_micro_batch(self, parameter: Any) -> None:
        group = self.optimizers[parameter].param_groups[0]
        decays = {key: item for key, item in group.items() if _DECAY_OF_AN_AVERAGE.fullmatch(key)}
        group |= {key: self._root(item) for key, item in decays.items()}
        self.update_one(parameter)
        group |= decays

    def _root(self, decay: Any) -> Any:
        if isinstance(decay, tuple | list):
            return tuple(map(self._root, decay))
        return decay ** (1 / self.micro_batches) if isinstance(decay, float) and decay > 0 else decay

    def after_backward(self, run: BaseRecipe) -> None:
        norms, self.norms = torch.stack(self.norms).tolist() if self.norms else [], []
        run.metrics.record({"grad_norm": math.hypot(*norms)})
        if 0 < (finite := sum(map(math.isfinite, norms))) < len(norms):
            log.warning(f"Of step {run.step}'s {len(norms)} gradients, the {finite} finite ones are already applied.")

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        yield from PerParameter.check_options(options, recipe)
        if recipe.precision == "fp16":
            yield OptionError("", _NO_FP16)
        if "clip_grad_norm" not in recipe.turned_off:
            yield OptionError(
                "", "never has all gradients, so their norm cannot be clipped. Use --clip_grad_norm null."
            )
        if recipe.axis_sizes["dp_replicate_size"] > 1:
            yield OptionError("", "uses gradients before other ranks could add theirs. Run it on one rank.")
