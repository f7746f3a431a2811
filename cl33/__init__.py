"""An audit of the claims made about operator-only language models."""

__version__ = "0.5.0"
