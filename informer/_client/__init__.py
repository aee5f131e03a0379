"""The requests to the API server: the Client's verbs, discovery, and lists and watches."""
