"""Calling what operators run beside Corral: webhooks and programs."""
