"""Notes each time that the host would wait for a real device."""

import ctypes
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path

_OWN_FILES = {str(Path(__file__).with_name(name)) for name in ("waits.py", "operators.py", "modules.py")}
_listeners = []


@contextmanager
def recorded():
    """Yield a list that gains each wait, as its cause and the line that called for it."""
    _listeners.append(found := [])
    try:
        yield found
    finally:
        _listeners[:] = [other for other in _listeners if other is not found]


def note(cause):
    # The main thread and autograd's own queue the step's work. A reader or a writer may wait as it likes.
    if _listeners and isinstance(threading.current_thread(), threading._MainThread | threading._DummyThread):
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        outside = (f"{name}:{line}" for name, line in frames if "/torch/" not in name and name not in _OWN_FILES)
        place = next(outside, "the backward pass")
        for found in _listeners:
            found.append(f"{cause} at {place}")


callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda cause: note(cause.decode()))
