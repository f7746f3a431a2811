"""Runs an author's own scripts, and records what they do."""
