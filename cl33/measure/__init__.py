"""Takes tensors in and gives per-row sums out. It knows no file and no expected value."""
