"""Verdicts, the pytest plugin, the baseline gate and the reports. No tensor arithmetic."""
