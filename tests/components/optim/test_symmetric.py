"""Newton-Schulz's Triton kernel: in Triton's interpreter, compiled without a device, and on a GPU."""

import dataclasses
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from recipe_components.optim import Muon, symmetric
from recipe_components.optim.orthogonalizers import orthogonalized
from recipe_components.optim.symmetric import NEWTON_SCHULZ, PLAIN, Products, mirrored, products_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux alone")

KERNEL = "recipe_components.optim.symmetric_kernel"
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.mark.skipif(bool(importlib.util.find_spec("triton")), reason="the other tests have Triton in this process")
def test_the_other_tests_pass_with_the_triton_that_make_test_keeps_apart(tmp_path):
    if not (folder := Path(sys.prefix, "triton")).is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `make .venv/triton`")
    options = ["-q", "-m", "not gpu", "-k", "not keeps_apart", "-p", "no:cacheprovider", "--basetemp", tmp_path / "t"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    result = subprocess.run([sys.executable, "-m", "pytest", __file__, *options], env=environment, capture_output=True)
    assert result.returncode == 0 and b"skipped" not in result.stdout, result.stdout.decode()


@pytest.fixture
def interpreted(monkeypatch):
    """The kernel's products in the interpreter, which is wrong in bf16. Triton reads the variable as it decorates."""
    # First, so that its own functions can still be compiled. Before 3.7, its interpreter fails with NumPy 2.4.
    pytest.importorskip("triton", minversion="3.7")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    spec = importlib.util.find_spec(KERNEL)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    products = Products(module.gram, module.quadratic)
    monkeypatch.setattr(symmetric, "mirrored", lambda: products)
    return products


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_products_are_right(products, wide):
    """Against float64, to within the one rounding of the result."""
    close = {"rtol": torch.finfo(wide.dtype).eps, "atol": 1e-4}
    gram = products.gram(wide)
    torch.testing.assert_close(gram.double(), wide.double() @ wide.double().mT, **close)
    quadratic, exact = products.quadratic(gram, -2.5, 0.75), gram.double()
    torch.testing.assert_close(quadratic.double(), -2.5 * exact + 0.75 * exact @ exact.mT, **close)


def wide_of(shape, dtype, device=CPU):
    matrices = (drawn(*shape) / max(shape[1:]) ** 0.5).to(device, dtype)
    return matrices.mT if shape[1] > shape[2] else matrices


@pytest.mark.parametrize("shape", [(1, 128, 128), (2, 300, 333), (2, 200, 130), (3, 5, 7)], ids=str)
def test_the_products_are_right_for_either_layout_and_any_edge(interpreted, shape):
    assert_products_are_right(interpreted, wide_of(shape, torch.float16))


@pytest.mark.parametrize("method", ["polar_express", "gram"])
def test_newton_schulz_gives_the_same_with_the_kernel(interpreted, method):
    matrices = drawn(1, 200, 144)
    ours, plain = (orthogonalized(matrices, method, False, 1e-8, products) for products in (interpreted, PLAIN))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    assert 0.8 < torch.linalg.svdvals(ours).min() <= torch.linalg.svdvals(ours).max() < 1.2


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_it_compiles_to_tensor_core_code_that_fits_every_cards_shared_memory(
    architecture, dtype, monkeypatch, tmp_path
):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module = importlib.import_module(KERNEL)
    kernel = module.times_transpose
    for unit_stride, adds_input in [("row_stride", False), ("column_stride", True)]:
        constants = {unit_stride: 1, "ADDS_INPUT": adds_input, **module.TILES}
        types = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
        types |= {"source": f"*{dtype}", "result": f"*{dtype}", "linear": "fp32", "square": "fp32"}
        aligned = [number for number, kind in enumerate(types.values()) if kind not in ("constexpr", "fp32")]
        hints = {(number,): [["tt.divisibility", 16]] for number in aligned}
        source = triton.compiler.ASTSource(kernel, types, constants, hints)
        compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=module.LAUNCH)
        assert {80: "mma.sync", 90: "wgmma.mma_async"}[architecture] in compiled.asm["ptx"]
        assert "cp.async" in compiled.asm["ptx"] and compiled.asm["cubin"]
        assert compiled.metadata.shared <= 99 * 1024  # That of sm_86 and sm_89.


@pytest.fixture
def tried_on_the_cpu(monkeypatch):
    monkeypatch.setattr(symmetric, "NEWTON_SCHULZ", dataclasses.replace(NEWTON_SCHULZ, suits=lambda *_: True))


def test_only_large_aligned_matrices_get_the_kernel(interpreted, tried_on_the_cpu):
    def chosen(rows, columns):
        return products_for(torch.zeros((), dtype=torch.float16).expand(1, rows, columns))

    assert chosen(1024, 4096) is interpreted
    assert chosen(768, 4096) is chosen(1030, 4096) is chosen(1024, 4100) is chosen(2**15, 2**16) is PLAIN


def test_a_kernel_that_forgets_to_mirror_is_left_out_with_a_message(monkeypatch, tried_on_the_cpu, caplog):
    monkeypatch.setattr(symmetric, "mirrored", lambda: PLAIN._replace(gram=lambda wide: PLAIN.gram(wide).tril()))
    assert products_for(torch.zeros(1, 1024, 1024)) is PLAIN
    assert "Newton-Schulz's symmetric product is left out on cpu, because its result differs" in caplog.text


def test_a_cpu_never_gets_the_kernel():
    assert products_for(torch.zeros(1, 1024, 1024, dtype=torch.bfloat16)) is PLAIN


@pytest.fixture
def on_a_gpu():
    if not NEWTON_SCHULZ.suits(CUDA, torch.bfloat16):
        pytest.skip("the kernel needs Triton and a card of compute capability 8.0 or more")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_products_are_right_on_a_gpu(on_a_gpu, dtype):
    assert NEWTON_SCHULZ.objection(CUDA, dtype) is None
    for shape in [(3, 1040, 2064), (1, 4096, 1024)]:
        assert_products_are_right(mirrored(), wide_of(shape, dtype, CUDA))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["polar_express", "gram"])
def test_muon_on_a_gpu_uses_the_kernel_repeats_itself_and_is_as_precise(on_a_gpu, method, monkeypatch):
    def update(precision):
        weight = torch.nn.Parameter(torch.zeros(2048, 1024, device=CUDA))
        weight.grad = drawn(2048, 1024).to(CUDA)
        Muon([weight], lr=1, orthogonalizer=method, precision=precision).step()
        return weight.detach()

    uses = []
    monkeypatch.setattr(symmetric, "mirrored", lambda: uses.append(1) or mirrored())
    exact, ours = update("float32"), update("auto")
    uses.clear()
    assert torch.equal(update("auto"), ours) and uses
    monkeypatch.setattr(symmetric, "mirrored", lambda: PLAIN)
    assert (ours - exact).norm() < 1.5 * (update("auto") - exact).norm()
