"""The workflows, and their steps."""
