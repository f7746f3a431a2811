"""`cl33 compare`: whether two runs, or two groups of seeds, really differ."""
