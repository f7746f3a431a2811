"""Documents, tokenizers, windows and conversations. Nothing here knows a model."""
