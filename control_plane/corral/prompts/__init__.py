"""Chat templates, tokenizers and the way back from tokens to text."""
