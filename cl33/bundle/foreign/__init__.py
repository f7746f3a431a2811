"""Other people's model code: importing it, and giving it our protocol with or without an adapter."""

ADAPTER_HELP = "write an adapter (docs/adapters.md)"
