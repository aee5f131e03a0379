"""Leader election on one Lease, and shards on one Lease each."""
