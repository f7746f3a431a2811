"""What a run found: the JSON report, each claim's verdict, and the gate between two reports."""
