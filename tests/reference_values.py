"""Runs the optimizers' reference cases. As a module, it is one rank of those that need two.

OPTIMIZER_VECTORS may name another folder of the same layout.
"""

import json
import os
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch

from recipe_components import optim
from recipe_engine.job import Job
from recipe_engine.mesh import Mesh
from tests.helpers import ROOT

FOLDER = Path(os.environ.get("OPTIMIZER_VECTORS", ROOT / "tests/fixtures/optimizer_vectors")).resolve()
DOCUMENTS = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
CASES = {f"{name}-{case['name']}": (own, case) for name, own in DOCUMENTS.items() for case in own["cases"]}

_OUR_NAMES = {"mu": "momentum", "epsilon": "eps"}
_WITH_MESH = {
    "muon": optim.Muon,
    "normuon": optim.NorMuon,
    "dion2": optim.Dion2,
    "dion": optim.Dion,
    "dion_reference": optim.Dion,
    "dion_simple": optim.Dion,
    "sparseloco": optim.SparseLoCo,
    "demo": optim.DeMo,
}


def _maker(algorithm, hyper, mesh):
    names = _OUR_NAMES | ({"rank": "simple_rank"} if algorithm == "dion_simple" else {})
    options = {names.get(key, key): "none" if item is None else item for key, item in hyper.items()}
    if algorithm in _WITH_MESH:
        return partial(_WITH_MESH[algorithm], mesh=mesh, **options)
    if algorithm == "local_steps":
        inner = {names.get(key, key): item for key, item in options["inner"].items() if key != "clip_norm"}
        outer = dict(options["outer"])
        options |= {"inner": partial(torch.optim.AdamW, **inner), "outer": _maker(outer.pop("algorithm"), outer, mesh)}
        return partial(optim.LocalSteps, mesh=mesh, **options)
    if algorithm in ("lion", "adamw"):
        options |= {"scalar_optimizer": algorithm, "scalar_weight_decay": options["weight_decay"]}
        return lambda weights: optim.Muon([{"params": weights, "is_hidden": False}], **options)
    if algorithm == "adamw_kahan":
        from bitsandbytes.optim import AdamW8bit

        return partial(optim.KahanSummation, inner=partial(AdamW8bit, **options))
    others = {"nesterov": partial(torch.optim.SGD, nesterov=True), "automagic": optim.Automagic}
    return partial((others | {"generic": optim.GenericOptim})[algorithm], **options)


def weights_of(name, mesh=None):
    """After each step, or each round."""
    document, case = CASES[name]
    hyper, dtype = case["hyper"], torch.bfloat16 if case["algorithm"] == "adamw_kahan" else torch.float32
    weights = {key: torch.nn.Parameter(torch.tensor(document["init"][key]).to(dtype)) for key in case["params"]}
    optimizer = _maker(case["algorithm"], hyper, mesh)(list(weights.values()))
    for key, basis in case.get("Q", {}).items():
        (drawn,) = optimizer.first_kept(weights[key][None].shape, optimizer.param_groups[0])
        assert drawn.shape[1:] == torch.tensor(basis).shape
        optimizer.state[weights[key]]["kept"] = [torch.tensor(basis).flatten()]
    results, peak = [], optimizer.param_groups[0]["lr"]
    for scale, gradients in zip(document["lr_scale"], document["grads"], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = peak * scale
        for key, weight in weights.items():
            weight.grad = torch.tensor(gradients[mesh.ranks.rank if mesh else 0][key]).to(dtype)
        if "inner" in hyper:
            torch.nn.utils.clip_grad_norm_(weights.values(), hyper["inner"].get("clip_norm", 1))
        optimizer.step()
        lost = {key: optimizer.state[weight].get("compensation", 0) for key, weight in weights.items()}
        results.append({key: weight.detach().float() + lost[key] for key, weight in weights.items()})
    return results[hyper.get("inner_steps", 1) - 1 :: hyper.get("inner_steps", 1)]


if __name__ == "__main__":
    ranks = Job(torch.device("cpu"), timedelta(minutes=2)).ranks
    usual = Mesh(torch.device("cpu"), "fp32")
    mesh = Mesh(usual.device, "fp32", ranks, usual.axis_sizes | {"dp_replicate_size": 2}, sums_replicas=False)
    shared = [name for name, (document, _) in CASES.items() if document["ranks"] == 2]
    torch.save({name: weights_of(name, mesh) for name in shared}, f"rank_{ranks.rank}.pt")
