"""HTTP requests to the API server."""
