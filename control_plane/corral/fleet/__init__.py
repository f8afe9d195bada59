"""Commands, the snapshot feed, and routers' leases and reports."""
