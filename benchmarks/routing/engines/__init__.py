"""Stand-ins for inference engines, light enough to share two cores with the router under test."""
