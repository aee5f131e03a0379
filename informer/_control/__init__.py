"""Leader election, the work queue, controllers, and running them."""
