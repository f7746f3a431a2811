"""Finds the record and the readout inside other people's model code, with no adapter."""

ADAPTER_HELP = "write an adapter (docs/adapters.md)"
