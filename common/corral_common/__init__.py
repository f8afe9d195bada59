"""Code that the control plane and the worker share."""
