"""The reflector, which keeps a store equal to the server."""
