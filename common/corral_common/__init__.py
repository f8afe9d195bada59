"""The little that the control plane and the worker must do alike."""
