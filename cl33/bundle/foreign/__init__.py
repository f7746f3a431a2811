"""Other people's model code: importing it, and giving it our protocol by search or by adapter."""

ADAPTER_HELP = "write an adapter (docs/adapters.md)"
