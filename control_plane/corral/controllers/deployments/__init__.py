"""The loops that keep deployments as declared: one for each driver, and the autoscaler."""
