"""Fits examples into packs of a fixed number of tokens."""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

from recipe_engine import OptionError
from recipe_engine.rng import permutation


def best_fit(lengths: Sequence[int] | np.ndarray, capacity: int, seed: int | None) -> list[list[int]]:
    """The indices in each pack. From the longest down, an example joins the fullest pack that has room for it.

    A seed decides between examples of equal length, so that neighbours in the file do not share a pack.
    """
    sizes = np.asarray(lengths, np.int64)
    if (longest := int(sizes.max())) > capacity:
        remedy = f"Set dataset.max_length to {capacity} or less."
        raise OptionError("pack_length", f"is {capacity}, but an example has {longest} tokens. {remedy}")
    order = np.arange(len(sizes)) if seed is None else permutation(len(sizes), seed, "packing")
    order = order[np.argsort(-sizes[order], kind="stable")]
    packs: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # The keys of by_room, sorted.
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        place = bisect_left(rooms, size)
        if place == len(rooms):
            room, pack = capacity, list[int]()
            packs.append(pack)
        else:
            room = rooms[place]
            pack = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        pack.append(index)
        if room - size not in by_room:
            insort(rooms, room - size)
        by_room.setdefault(room - size, []).append(pack)
    # Or an unshuffled run would meet its longest examples first, and a cap would keep only those.
    return (
        sorted(packs, key=min) if seed is None else [packs[place] for place in permutation(len(packs), seed, "packs")]
    )
