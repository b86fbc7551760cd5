"""SparseLoCo's parts that no reference value covers."""

import pytest
import torch

from recipe_components.optim import SparseLoCo
from recipe_components.optim.messages import MessageForm


@pytest.mark.parametrize("length", [1, 2, 35, 2368, 4096])
def test_a_message_comes_back_as_it_was_written(length):
    positions, values = torch.randint(length, (3, 7)), torch.randn(3, 7)
    positions[0, 0] = length - 1
    form = MessageForm(3, length, 7, None, 6)
    torch.testing.assert_close(form.read(form.write(positions, values)), (positions, values), rtol=0, atol=0)


def test_128_of_4096_at_two_bits_take_224_bytes_a_tile():
    message = MessageForm(10, 4096, 128, 4, 6).write(torch.randint(4096, (10, 128)), torch.randn(10, 128))
    assert message.nbytes == 10 * 224 + 4 * 4


@pytest.mark.parametrize("shape", [(), (7,), (4, 3, 2)])
@pytest.mark.parametrize("use_dct", [False, True])
def test_with_every_entry_sent_it_is_sgd_for_any_shape(shape, use_dct):
    ours, theirs, idle = (torch.nn.Parameter(torch.ones(shape)) for _ in range(3))
    momentum = {"lr": 1, "momentum": 0.5, "nesterov": True}
    optimizers = (
        SparseLoCo([idle, ours], top_k=64, chunk_size=8, use_dct=use_dct, **momentum),
        torch.optim.SGD([theirs], **momentum),
    )
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert (idle == 1).all()
