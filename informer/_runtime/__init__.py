"""Threads, the clock, waiting, cancelling, stopping and the log."""
