"""Gives a folder a manifest, and a ledger of the figures that the claims measure on it."""
