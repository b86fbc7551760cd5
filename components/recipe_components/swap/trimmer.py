"""Keeps the holes in the heap from growing, step after step, as large as the memory that swapping saves."""

import psutil

from recipe_components.models.heap import trim_heap

_SLACK_BYTES = 256 * 2**20
_SLACK_SHARE = 0.25


class HeapTrimmer:
    """Trims only when the process outgrows what a whole forward and backward pass has needed after a trim.

    Every page that is given back costs a fault when it is reused. Trimming in every pass would cost a sixth of a step.
    """

    def __init__(self, block_count: int) -> None:
        self.process = psutil.Process()
        self.blocks_in_pass = 2 * block_count
        self.level = 0
        self.blocks_since_trim = 0

    def between_blocks(self) -> None:
        resident = self.process.memory_info().rss
        self.blocks_since_trim += 1
        if self.blocks_since_trim <= self.blocks_in_pass:
            self.level = max(self.level, resident)
        elif resident > self.level + max(_SLACK_BYTES, _SLACK_SHARE * self.level):
            trim_heap()
            self.blocks_since_trim = 0
