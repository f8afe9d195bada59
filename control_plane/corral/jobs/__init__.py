"""The workflow engine. A job has a subject of any kind, and this package knows none of them."""
