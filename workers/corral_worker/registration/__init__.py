"""A worker that adds itself to a control plane, and drains itself before it stops."""
