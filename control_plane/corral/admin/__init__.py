"""The REST API and the UI."""
