"""A callback that logs what the first rank has sent over TCP, by the Linux kernel's own count."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from recipe_engine import BaseRecipe, Callback

# In struct tcp_info, and of an IPv4 and a TCP header with timestamps.
_SEGMENTS_OUT_AT, _BYTES_SENT_AT, _HEADERS = 136, 200, 52


class WireBytes(Callback):
    """A running total, so that the difference between two steps has all that came between: headers and logging too."""

    def after_step(self, run: BaseRecipe) -> None:
        total = 0
        for entry in Path("/proc/self/fd").iterdir():
            with suppress(OSError):  # Most are not TCP sockets.
                if str(entry.readlink()).startswith("socket:"):
                    with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                    total += struct.unpack_from("Q", info, _BYTES_SENT_AT)[0]
                    total += _HEADERS * struct.unpack_from("I", info, _SEGMENTS_OUT_AT)[0]
        if run.mesh.ranks.is_first:
            run.metrics.record({"wire/bytes": total})
