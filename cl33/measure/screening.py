"""Nothing uses this module. It goes with its import in tests/support.py."""
