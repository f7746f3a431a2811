"""An audit of the claims made about operator-only language models."""

import sys

from cl33.moved import MovedModules

__version__ = "0.3.0"

sys.meta_path.insert(0, MovedModules())
