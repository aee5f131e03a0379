"""Leader election on one Lease, and shards on one Lease each.

lease.py          one Lease, read and written by client-go's rules, and the settings for that
candidate.py      what LeaderElector and Shards share: start, stop, the thread, the watch and the errors

elector.py        LeaderElector, and its protocol
callbacks.py      the users' functions that an elector calls

shards.py         Shards, and the threads that run a Replica
replica.py        the shard protocol: read this first of the files below
shard_leases.py   the names and labels of its Leases, and its settings
layout.py         the Lease that all replicas hold together
shard.py          the Lease and the Terms of one shard
membership.py     the Leases that say which replicas are alive
lease_view.py     what a replica knows of the others' Leases
balance.py        who should hold which shards
"""
