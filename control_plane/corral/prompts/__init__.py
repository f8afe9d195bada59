"""Chat templates, tokenizers, and parsers for a model's output."""
