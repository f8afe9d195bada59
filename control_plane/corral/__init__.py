"""Corral, a control plane for LLM inference workers. Every module is internal: docs/ says what is public."""
