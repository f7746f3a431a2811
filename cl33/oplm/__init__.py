"""Our operator model. These modules import nothing else of cl33, and an export ships them as is."""
