"""Our operator-only language model and its probe."""
