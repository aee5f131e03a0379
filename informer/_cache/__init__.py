"""From a watch event to a handler: the reflector, the indexer, the delta queue and the listener."""
