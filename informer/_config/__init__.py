"""Finding the cluster, and credentials for it that stay fresh."""
