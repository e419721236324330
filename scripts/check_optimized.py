"""Run check_models.py with `optimize=True`. It takes that script's arguments.

python scripts/check_optimized.py FOLDER...
"""

import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import tensorferry

TOOLS = Path(__file__).resolve().parents[2] / "shared" / "tools"

if __name__ == "__main__":
    sys.path.append(str(TOOLS))
    with mock.patch.object(tensorferry, "load", partial(tensorferry.load, optimize=True)):
        runpy.run_path(str(TOOLS / "check_models.py"), run_name="__main__")
