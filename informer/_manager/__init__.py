"""run(), with its probes and metrics."""
