"""Our controls and experiments. None of them is a claim of the paper."""
