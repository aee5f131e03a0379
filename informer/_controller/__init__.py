"""Controllers: the work queue, workers, expectations, finalizers and Events."""
