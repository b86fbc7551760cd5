"""The process that holds a tracker's library, and answers the run's calls one at a time."""

import os
import pkgutil
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from time import sleep

from recipe_components.tracking.client import Client

_SECONDS_TO_OUTLIVE = 30


def serve(connection: Connection, parent: int) -> None:
    target, options = connection.recv()
    client: Client | None = None
    is_connected = False
    with suppress(EOFError, OSError):
        # The connection alone would not tell that the run is gone, because its data workers inherit that.
        while os.getppid() == parent:
            if not connection.poll(0.2):
                continue
            method, arguments = connection.recv()
            result = failure = None
            try:
                client = client or pkgutil.resolve_name(target)(**options)
                result = getattr(client, method)(*arguments)
                is_connected = method != "end"
            except Exception as error:
                failure = str(error).strip() or type(error).__name__
            connection.send((result, failure, client.warnings if client else []))
            if client:
                client.warnings = []
    if client and is_connected:
        client.end("failed", "the process was killed")


def _leave_after(parent: int) -> None:
    """End this process some time after its parent, even from within a call that never returns."""
    while os.getppid() == parent:
        sleep(1)
    sleep(_SECONDS_TO_OUTLIVE)
    os._exit(1)


if __name__ == "__main__":
    # SLURM signals every process of a job, and this one has yet to record how the run stops.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    descriptor, parent_id = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_leave_after, args=(parent_id,), daemon=True).start()
    serve(Connection(descriptor), parent_id)
