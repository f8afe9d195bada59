"""Settings, the command line and wiring."""
