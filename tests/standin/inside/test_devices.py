"""That the stand-ins catch what they are for, and compute what a real device would."""

import pytest
import torch
import torch.nn.functional as F

from recipe_engine import RecipeError
from tests import standin
from tests.standin import waits
from tests.standin.runs import assert_few_waits, only_on, smoke

pytestmark = pytest.mark.standin
DEVICE = standin.KINDS[standin.active].device


def planted(name, folder):
    return smoke("full", folder / "ours", objective={"_target_": f"tests.standin.planted.{name}"})


@only_on("cuda", "mps")
def test_a_tensor_left_on_the_cpu_is_caught(tmp_path):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        planted("ForgetsTheDevice", tmp_path)


@only_on("mps")
def test_a_double_is_caught(tmp_path):
    with pytest.raises(TypeError, match="MPS does not support Double"):
        planted("UsesDoubles", tmp_path)


@only_on("cuda")
def test_an_item_in_a_loop_is_caught_with_its_line(tmp_path):
    trained = planted("ReadsEachWeight", tmp_path)
    with pytest.raises(AssertionError, match=r"_local_scalar_dense at .*planted\.py:\d+"):
        assert_few_waits(trained)


@only_on("cuda-no-bf16")
def test_bf16_is_caught_on_a_device_that_lacks_it(tmp_path):
    with pytest.raises(RecipeError, match="no BFloat16"):
        smoke("pretrain", tmp_path / "ours", precision="bf16")


def registered(tensor):
    assert not torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
    try:
        return tensor.to("cuda", non_blocking=True)
    finally:
        torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


WAITING = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x[0]),
    "to the host": lambda x: x.cpu(),
    "to unpinned memory": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "from unpinned memory": lambda x: torch.ones(4).to(x.device, non_blocking=True),
    "blocking from pinned memory": lambda x: torch.ones(4).pin_memory().to(x.device),
    "from a list": lambda x: x.new_tensor([1, 2]),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "indices on the host": lambda x: x[torch.arange(2)],
    "repeats": lambda x: x.repeat_interleave(x.long()),
    "device": lambda x: torch.cuda.synchronize(),
    "stream": lambda x: torch.cuda.Stream().synchronize(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
}
NOT_WAITING = {
    "arithmetic": lambda x: x * torch.tensor(2.0) + x[x.long()],
    "from pinned memory": lambda x: torch.ones(4).pin_memory().to(x.device, non_blocking=True),
    "from registered memory": lambda x: registered(torch.ones(4)),
    "to pinned memory": lambda x: x.to("cpu", non_blocking=True),
    "between streams": lambda x: torch.cuda.Stream().wait_stream(torch.cuda.current_stream()),
}


@only_on("cuda")
@pytest.mark.parametrize("name", WAITING | NOT_WAITING)
def test_what_would_make_the_host_wait_is_noted_once(name):
    values = torch.ones(4, device="cuda")
    with waits.recorded() as noted:
        (WAITING | NOT_WAITING)[name](values)
    assert len(noted) == (name in WAITING)


def test_memory_is_counted_and_starts_as_nans():
    before = torch.accelerator.memory_allocated()
    values = torch.empty(1000, device=DEVICE)
    assert torch.accelerator.memory_allocated() == before + 4000 and values.isnan().all()
    del values
    assert torch.accelerator.memory_allocated() == before


@only_on("mps")
def test_the_two_known_faults_of_mps_are_there():
    values, ones = torch.arange(4.0, device="mps"), torch.ones(1, 2, 2, device="mps")
    assert values[2:].to("cpu", torch.float16).tolist() != [2, 3] == values[2:].cpu().tolist()
    assert torch.full_like(ones, torch.nan).baddbmm_(ones, ones, beta=0).isnan().all()


@only_on("cuda")
@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_the_fused_attention_operators_agree_with_the_cpus_attention_under_a_mask(kernel):
    """Two examples, of which the second has two keys more than queries, in a window of three."""
    seen = torch.block_diag(torch.ones(2, 2).tril(), torch.ones(4, 6).tril(2).triu()).bool()
    parts = [torch.randn(1, length, 2, 8).half().float().requires_grad_() for length in (6, 8, 8)]
    expected = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), seen).transpose(1, 2)
    own = [part.cuda().half() for part in parts]
    edges = torch.tensor([[0, 2, 6], [0, 2, 8]], dtype=torch.int32).cuda()
    if kernel == "flash":
        from torch.nn.attention.varlen import varlen_attn

        ours = varlen_attn(*(part[0] for part in own), *edges, 4, 6, window_size=(2, 0))[None]
        gradients = torch.autograd.grad(ours, parts, ours)
    else:
        aten, own = torch.ops.aten, [part.detach() for part in own]
        ours, sums, *state = aten._efficient_attention_forward(*own, None, *edges, 4, 6, 0.0, 2, True, window_size=3)
        arguments = *own, None, ours, *edges, 4, 6, sums, 0.0, *state[:2], 2, False
        gradients = aten._efficient_attention_backward(ours, *arguments, window_size=3)[:3]
    expected = [expected, *torch.autograd.grad(expected, parts, expected)]
    torch.testing.assert_close([item.cpu().float() for item in (ours, *gradients)], expected, rtol=0, atol=0.02)
