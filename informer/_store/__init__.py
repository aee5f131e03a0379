"""The indexer, which holds objects and their indexes."""
