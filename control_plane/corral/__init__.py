"""Corral, a control plane for LLM inference workers. Every module is internal; see docs/ for what is public."""
