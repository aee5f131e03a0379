"""The Client, discovery, and the requests of a list and a watch."""
