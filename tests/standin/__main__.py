"""Run Python on a stand-in device. Processes that it starts have none.

python -m tests.standin cuda -m pytest -m gpu
python -m tests.standin mps -m recipe_engine smoke/full
python -m tests.standin cuda-no-bf16 script.py
"""

import runpy
import sys

from tests.standin import KINDS, install

if len(sys.argv) < 3 or sys.argv[1] not in KINDS:
    sys.exit(f"{__doc__}\nThe devices are {', '.join(KINDS)}.")
install(sys.argv[1])
if sys.argv[2] == "-m":
    sys.argv = sys.argv[3:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
