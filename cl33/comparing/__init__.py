"""Measures the bundles and checkpoints that are to be compared, by running their claims."""
