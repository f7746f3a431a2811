"""`cl33 bench`: the audit's path beside the plain one. docs/speed.md has the method."""
