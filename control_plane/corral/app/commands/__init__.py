"""The commands that call the REST API."""
