"""Image inputs: validating them, reading their pixels, and computing their embeddings."""
