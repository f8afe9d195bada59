"""What a worker of each role does with a request."""
