"""Gives each matrix to one rank, which works on it whole and sends every rank its part of the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from recipe_components.models.placement import placement_of
from recipe_components.storage.shards import Region, region_of
from recipe_engine import Mesh
from recipe_engine.mesh import DATA


def axes_with_one_gradient(mesh: Mesh) -> list[str]:
    """Return the axes of a pipeline's stage along which each rank has a part or a copy of the same gradients."""
    return [axis for axis in (*DATA, "cp", "tp") if mesh.sums_replicas or axis != "dp_replicate"]


class Solved(NamedTuple):
    """What is made of a batch of whole tensors, each with the batch as its first dimension.

    Attributes:
        like_weight: Results of the parameter's shape, of which a rank gets only its part.
        whole: Small results, which every rank gets whole.
    """

    like_weight: list[Tensor]
    whole: list[Tensor]


class _Holding(NamedTuple):
    region: Region
    is_copy: bool


class Owners:
    """Shares the matrices out among the ranks along `axes_with_one_gradient`."""

    def __init__(self, parameters: Mapping[str, Tensor], mesh: Mesh) -> None:
        axes = axes_with_one_gradient(mesh)
        self.group, self.size, self.index = mesh.group(*axes), mesh.size(*axes), mesh.index(*axes)
        self.device = mesh.device
        (line,) = (line for line in mesh.lines(*axes) if mesh.ranks.rank in line)
        everyones = mesh.ranks.gather(
            {name: _Holding(region_of(item), placement_of(item).is_copy) for name, item in parameters.items()}
        )
        self.holdings = {item: [everyones[rank][name] for rank in line] for name, item in parameters.items()}

    def solve(
        self,
        parameters: Sequence[Tensor],
        parts: Sequence[Tensor],
        work: Callable[[Tensor, slice], Solved],
        counts: tuple[int, Sequence[int]],
    ) -> list[Solved]:
        """Return this rank's results for each parameter. They have one shape, and rank n owns every n-th.

        Args:
            parts: This rank's part of each input.
            work: Gets the whole inputs that this rank owns, and which of the parameters those are.
            counts: How many results are like the weight, and the elements of each that is whole.
        """
        owned = slice(self.index, None, self.size)
        wholes = self._assembled(parameters, parts)
        solved = work(wholes, owned) if len(wholes) else Solved([], [])
        leaving = [
            [
                piece
                for number, parameter in enumerate(parameters[owned])
                for piece in (
                    *(result[number][self.holdings[parameter][rank].region] for result in solved.like_weight),
                    *(result[number] for result in solved.whole),
                )
            ]
            for rank in range(self.size)
        ]
        shapes = [[*[part.shape] * counts[0], *((count,) for count in counts[1])] for part in parts]
        expected = [[shape for own in shapes[rank :: self.size] for shape in own] for rank in range(self.size)]
        arrived = [iter(pieces) for pieces in self._exchanged(leaving, expected)]
        results = [[next(arrived[number % self.size]) for _ in own] for number, own in enumerate(shapes)]
        return [Solved(own[: counts[0]], own[counts[0] :]) for own in results]

    def _assembled(self, parameters: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
        owned, shape = parameters[self.index :: self.size], parameters[0].shape
        wholes = torch.empty(len(owned), *shape, device=self.device)
        if all(_shape_of(holding.region) == shape for item in parameters for holding in self.holdings[item]):
            return torch.stack(list(parts[self.index :: self.size])).to(wholes) if owned else wholes
        sent = [
            None if placement_of(parameter).is_copy else part for parameter, part in zip(parameters, parts, strict=True)
        ]
        leaving = [[part for part in sent[rank :: self.size] if part is not None] for rank in range(self.size)]
        places: list[list[Tensor]] = [[] for _ in range(self.size)]
        for whole, parameter in zip(wholes, owned, strict=True):
            for own, holding in zip(places, self.holdings[parameter], strict=True):
                own += [] if holding.is_copy else [whole[holding.region]]
        arrived = self._exchanged(leaving, [[place.shape for place in own] for own in places])
        for own, pieces in zip(places, arrived, strict=True):
            for place, piece in zip(own, pieces, strict=True):
                place.copy_(piece)
        return wholes

    def _exchanged(
        self, leaving: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Sequence[int]]]
    ) -> list[list[Tensor]]:
        """Tensors for each rank, and the shapes of those from each, in one exchange."""
        pieces = (piece.reshape(-1).to(self.device, torch.float32) for own in leaving for piece in own)
        flat = torch.cat([torch.empty(0, device=self.device), *pieces])
        sizes = [[math.prod(shape) for shape in own] for own in expected]
        totals = [sum(own) for own in sizes]
        received = flat.new_empty(sum(totals))
        dist.all_to_all_single(received, flat, totals, [sum(map(Tensor.numel, own)) for own in leaving], self.group)
        return [
            [piece.view(*shape) for piece, shape in zip(block.split(own), shapes, strict=True)] if own else []
            for block, own, shapes in zip(received.split(totals), sizes, expected, strict=True)
        ]


def _shape_of(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)
