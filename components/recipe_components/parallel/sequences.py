"""Sequence parallelism: outside a block's attention and MLP, each tensor-parallel rank keeps only some tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Size, Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from recipe_engine import OptionError, TrainingError


def share_tokens(
    runs: Sequence[Sequence[nn.Module]], last_layers: Sequence[nn.Module], mesh: DeviceMesh
) -> list[nn.Module]:
    """Share the tokens out among the ranks, and return the modules that now see only some.

    Args:
        runs: Blocks that follow each other. The tokens are shared out before each run, and gathered after it.
        last_layers: Those that end an attention or an MLP, and give each rank its tokens.
    """
    between: list[nn.Module] = []
    for run in runs:
        for block in run:
            wrapper = _SharedBlock(block.forward, mesh, block is run[0], block is run[-1])
            block.forward = wrapper
            for name, part in block.named_children():
                if any(layer in last_layers for layer in part.children()):
                    part.register_forward_pre_hook(wrapper.gather_input, with_kwargs=True)
                elif all(item.ndim == 1 for item in part.parameters()) and not getattr(part, "p", 0):
                    between.append(part)
                else:
                    problem = f"cannot follow {name}, which is neither in the model's plan nor a norm. Remove it."
                    raise OptionError("sequence_parallel", problem)
            if any(True for _ in block.parameters(recurse=False)):
                raise OptionError("sequence_parallel", "cannot follow blocks with weights of their own. Remove it.")
    return between


class _SharedBlock:
    """Inside any recomputation, so that a second run of the block knows its micro-batch's length."""

    def __init__(self, forward: Callable[..., Tensor], mesh: DeviceMesh, is_first: bool, is_last: bool) -> None:
        self.forward, self.mesh, self.is_first, self.is_last = forward, mesh, is_first, is_last

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("position_ids") is None:
            raise TrainingError("distributed.sequence_parallel needs blocks that are given position_ids. Remove it.")
        self.length = kwargs["position_ids"].shape[-1]
        if self.is_first:
            hidden = DTensor.from_local(hidden, self.mesh, [Replicate()]).redistribute(placements=[Shard(1)]).to_local()
        hidden = self.forward(hidden, *args, **kwargs)
        return self._gathered(hidden) if self.is_last else hidden

    def gather_input(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if args:
            return (self._gathered(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": self._gathered(kwargs["hidden_states"])}

    def _gathered(self, own: Tensor) -> Tensor:
        rows, _, width = own.shape
        shape, stride = Size((rows, self.length, width)), (self.length * width, width, 1)
        return DTensor.from_local(own.contiguous(), self.mesh, [Shard(1)], shape=shape, stride=stride).full_tensor()
