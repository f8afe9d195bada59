"""Parsing, diffing and exporting fleet files. No I/O."""
