"""One module for each engine, with all of its quirks."""
