"""Keeps the holes in the heap from growing as large as the memory that swapping saves."""

import psutil

from recipe_components.models.heap import trim_heap

_SLACK_BYTES = 256 * 2**20
_BLOCKS_TO_SETTLE = 3


class HeapTrimmer:
    """Trims only after the process has grown, because every page that is given back costs a fault when it is reused."""

    def __init__(self) -> None:
        self.process = psutil.Process()
        self.level = 0
        self.blocks_since_trim = 0

    def between_blocks(self) -> None:
        resident = self.process.memory_info().rss
        self.blocks_since_trim += 1
        if self.blocks_since_trim <= _BLOCKS_TO_SETTLE:  # What a block needs to work in is coming back.
            self.level = resident
        elif resident > self.level + _SLACK_BYTES:
            trim_heap()
            self.blocks_since_trim = 0
