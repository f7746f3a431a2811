"""`cl33 bench` times the audit's scoring against naive PyTorch. docs/speed.md has the method."""
