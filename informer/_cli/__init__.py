"""The `informer` command."""
