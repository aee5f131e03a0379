"""Shards: the keys are spread over all replicas, with one Lease for each shard."""
