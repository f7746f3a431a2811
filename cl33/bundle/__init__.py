"""Bundles on disk: manifests, checkpoints, slices and ledgers, and the subjects made from them."""
