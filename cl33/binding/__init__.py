"""Turns a checkpoint and its code into a model that follows our protocol."""
