"""The generic workflow runner, its wake-up and its sweeper."""
