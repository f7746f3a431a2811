import os
import sys

# `python -m` puts the current folder first on the path, and that may be a bundle with code in it.
if sys.path[0] == os.getcwd():  # noqa: PTH109 - pathlib could come from that folder too
    sys.path[:] = [*sys.path[1:], os.path.dirname(os.path.dirname(__file__))]  # noqa: PTH120

from cl33.cli import main

main()
