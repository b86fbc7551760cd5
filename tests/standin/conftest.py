from tests import standin

# Those tests need a process with a stand-in device, which test_standins.py starts.
collect_ignore = [] if standin.active else ["inside"]
