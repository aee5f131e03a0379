"""The programs that are measured. Each runs in a fresh process, most under a Python of their own."""
