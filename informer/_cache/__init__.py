"""Reflector, indexer, delta queues, subscriptions and the informers made of them."""
