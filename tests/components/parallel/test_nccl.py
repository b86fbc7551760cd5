"""Each kind of parallelism on two GPUs. It needs no network."""

import pytest
import torch

from tests.components.parallel.launching import run_cases

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")]

LAYOUTS = {
    **{axis: {axis: 2} for axis in ("dp_replicate_size", "dp_shard_size", "tp_size", "pp_size", "cp_size", "ep_size")},
    "offloaded": {"cpu_offload": True},
}


def test_each_layout_gives_the_result_of_one_gpu(recipe, settings, alone, assert_same_result, tmp_path):
    overrides = settings("mixtral", device="cuda", precision="fp32")
    run_cases(2, recipe, {name: overrides | {"distributed": layout} for name, layout in LAYOUTS.items()}, tmp_path)
    for name in LAYOUTS:
        assert_same_result(tmp_path / name, alone(overrides), tolerance=1e-4)
