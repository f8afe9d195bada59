"""What `make gpu` measures, with random weights and no network."""
