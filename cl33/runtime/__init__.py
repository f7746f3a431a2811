"""An open bundle and its subjects: runs each pass over a slice once, and keeps the sums."""
