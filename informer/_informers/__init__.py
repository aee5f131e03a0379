"""Informer, InformerSet and their factory, and following kinds as they come and go."""
