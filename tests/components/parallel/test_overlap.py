"""What the overlapped all-reduce refuses. Its results are checked on real ranks, in test_two_ranks.py."""

from types import SimpleNamespace

import pytest
import torch

from recipe_components.parallel.overlap import OverlappedSum
from recipe_engine import TrainingError


def test_a_step_is_not_taken_again_when_only_a_part_of_a_gradient_has_left():
    weight = torch.nn.Parameter(torch.ones(3))
    overlapped = OverlappedSum(SimpleNamespace(start_sum=lambda tensor: None), [weight])
    with pytest.raises(MemoryError), overlapped.around_microbatch(is_last=True):
        weight.sum().backward()
        raise MemoryError
    with pytest.raises(TrainingError, match="arrives in several parts"), overlapped.around_microbatch(is_last=True):
        weight.sum().backward()
        weight.sum().backward()
