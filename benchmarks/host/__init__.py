"""What the worker costs its host, with a sleep standing in for the model."""
