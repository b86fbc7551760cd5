"""Five Newton-Schulz steps that bring the singular values of a batch of matrices near to 1."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from recipe_components.optim.symmetric import PLAIN, Products, products_for

Orthogonalizer = Literal["classic", "tuned", "polar_express", "gram"]
Triple = tuple[float, float, float]

_GRAM_MARGIN = 1.05
_TRIPLES: dict[str, Sequence[Triple]] = {
    "classic": [(3.4445, -4.7750, 2.0315)] * 5,
    "tuned": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.156554525, -22.48329293, 15.87876992),
        (4.042929935, -2.808917466, 0.5000178451),
        (3.891667802, -2.772484153, 0.5060648179),
        (3.285753658, -2.368129493, 0.4644902423),
        (2.346541326, -1.709782838, 0.4232355117),
    ],
    "gram": [
        (a / _GRAM_MARGIN, b / _GRAM_MARGIN**3, c / _GRAM_MARGIN**5)
        for a, b, c in (
            (8.287212018, -23.59588652, 17.30038731),
            (4.107059112, -2.947849917, 0.5448431083),
            (3.948690853, -2.908902116, 0.5518191394),
            (3.318419657, -2.488488024, 0.5100489401),
            (2.300652020, -1.668903985, 0.4188073120),
        )
    ],
}


def orthogonalized(
    matrices: Tensor, method: Orthogonalizer, in_16_bits: bool, eps: float, products: Products | None = None
) -> Tensor:
    """Orthogonalize (batch, rows, columns), giving fp32. Zero stays zero. By default, `products` are the fastest."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    rounded, triples = torch.bfloat16 if in_16_bits else torch.float32, _TRIPLES[method]
    wide = (matrices.mT if is_tall else matrices).to(rounded)
    if method == "gram":
        wide = wide.float()
        wide = (wide / (_norms(wide) + 1e-7)).to(torch.float16 if in_16_bits else torch.float32)
    else:
        wide = wide / (_norms(wide) * (1.02 if method == "polar_express" else 1) + eps)
    products = products or products_for(wide)
    if method == "gram" and wide.shape[1] < wide.shape[2]:
        # Starting again from the matrix itself after two steps is what keeps fp16 stable.
        wide = _on_small_side(_on_small_side(wide, triples[:2], products), triples[2:], products)
    else:
        for a, b, c in triples:
            wide = torch.baddbmm(wide, products.quadratic(products.gram(wide), b, c), wide, beta=a)
    return (wide.mT if is_tall else wide).to(rounded).float()


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


def _on_small_side(wide: Tensor, triples: Sequence[Triple], products: Products) -> Tensor:
    """The same steps, gathered into one square factor."""
    gram, identity = products.gram(wide), torch.eye(wide.shape[1], dtype=wide.dtype, device=wide.device)
    factor = None
    for number, (a, b, c) in enumerate(triples, 1):
        # The later ones are products of unlike factors, which rounding leaves less symmetric than the kernel assumes.
        rest = (products if number == 1 else PLAIN).quadratic(gram, b, c)
        factor = rest + a * identity if factor is None else torch.baddbmm(factor, factor, rest, beta=a)
        if number < len(triples):
            half = torch.baddbmm(gram, gram, rest, beta=a)
            gram = torch.baddbmm(half, rest, half, beta=a)
    assert factor is not None
    return factor @ wide
