"""From a recipe to a bundle: corpus, language model, probe."""
