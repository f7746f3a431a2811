"""What a run found: the JSON report, and the gate that compares two of them."""
