"""The fleet file: from bytes as people save them to a desired fleet, and back. No I/O."""
