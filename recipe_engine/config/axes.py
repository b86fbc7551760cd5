"""How a job's ranks are divided among the kinds of parallelism."""

import math
from collections.abc import Mapping
from typing import Any

from recipe_engine.errors import OptionError

AXES = ("dp_replicate_size", "dp_shard_size", "tp_size", "pp_size", "cp_size", "ep_size")


def axis_sizes(options: Mapping[str, Any], rank_count: int | None, may_shard: bool) -> dict[str, int]:
    """Left-over ranks go to data parallelism. Experts take none of their own: the data ranks share them out.

    Args:
        rank_count: None for the fewest that the options allow.
        may_shard: Whether left-over ranks shard the weights, rather than replicate them.
    """
    sizes = {axis: options.get(axis) or 1 for axis in AXES}
    named = {axis: size for axis, size in sizes.items() if size > 1 and axis != "ep_size"}
    candidates = ("dp_shard_size", "dp_replicate_size") if may_shard else ("dp_replicate_size",)
    open_axis = next((axis for axis in candidates if not options.get(axis)), None)
    needed = math.prod(named.values())
    fewest = needed * (sizes["ep_size"] // math.gcd(sizes["ep_size"], _data_ranks(sizes)) if open_axis else 1)
    count = rank_count or fewest
    if count % fewest or (count != needed and not open_axis):
        asked = ", ".join(f"{axis} {size}" for axis, size in sizes.items() if options.get(axis))
        wanted = f"a multiple of {fewest}" if open_axis else fewest
        remedy = f"Change the sizes, or start it with --nproc-per-node {fewest}."
        raise OptionError("", f"needs {wanted} ranks for {asked}, and the job has {count}. {remedy}")
    if open_axis:
        sizes[open_axis] = count // needed
    if _data_ranks(sizes) % sizes["ep_size"]:
        product = f"dp_replicate_size x dp_shard_size x cp_size, which is {_data_ranks(sizes)}"
        raise OptionError("ep_size", f"must divide {product}, because those ranks share the experts out.")
    return sizes


def _data_ranks(sizes: Mapping[str, int]) -> int:
    return sizes["dp_replicate_size"] * sizes["dp_shard_size"] * sizes["cp_size"]
