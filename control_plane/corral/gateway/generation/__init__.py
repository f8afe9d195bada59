"""Serving requests from workers that take and give token ids."""
