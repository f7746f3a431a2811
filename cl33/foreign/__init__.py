"""Other people's code: running their scripts, finding the record in it, and adapters."""
