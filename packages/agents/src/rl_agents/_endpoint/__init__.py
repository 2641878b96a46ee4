"""The HTTP server, and the requests that it answers."""
