"""What the optimizers that are built around others share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from recipe_components.optim.base import Group
from recipe_components.optim.schedule_free import SwitchesWeights
from recipe_engine import Callback, OptionError
from recipe_engine.config.spec import Spec
from recipe_engine.config.traits import LOCAL_STEPS, OWN_SYNC

# A `_partial_` node, which is given the parameter groups.
OptimizerMaker = Callable[..., Optimizer]


def innermost(optimizer: Spec) -> Spec:
    """The optimizer that gets the parameter groups."""
    inner = optimizer.options.get("inner")
    return innermost(inner) if isinstance(inner, Spec) else optimizer


def as_groups(params: Iterable[Any]) -> list[Group]:
    members = list(params)
    return members if members and isinstance(members[0], dict) else [{"params": members}]


def problems_with_wrapped(options: Mapping[str, Any], name: str) -> Iterator[OptionError]:
    spec = options[name]
    if not isinstance(spec, Spec):
        return
    if not spec.is_partial:
        yield OptionError(name, "is built later, when its parameters are known. Add `_partial_: true` to it.")
    elif LOCAL_STEPS in spec.traits or (isinstance(spec.target, type) and issubclass(spec.target, Callback)):
        yield OptionError(name, f"cannot be {spec.target.__name__}, which must be the outermost optimizer.")
    elif name == "inner" and OWN_SYNC in spec.traits:
        yield OptionError(name, "exchanges gradients itself. Use it alone, or as the `outer` of LocalSteps.")
    elif isinstance(spec.kind, SwitchesWeights):
        yield OptionError(name, "is schedule-free, and its averaged weights could not be reached here. Use it alone.")
