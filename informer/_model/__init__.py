"""Kubernetes objects, resources, selectors and errors. Nothing in this package does I/O or uses threads."""
