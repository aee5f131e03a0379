"""Shared informers, leader election and controllers for Kubernetes."""

__version__ = "0.1.0"
