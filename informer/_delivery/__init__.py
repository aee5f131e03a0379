"""SharedCache, and how its deltas reach handlers, streams and waiters."""
