"""The pytest plugin: it collects claims, gives them their fixtures, and judges their figures."""
