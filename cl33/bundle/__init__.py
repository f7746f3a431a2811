"""What is on disk: manifests, downloads, checkpoints, slices, text and ledgers."""
