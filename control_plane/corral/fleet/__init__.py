"""What happens to the fleet: commands, health, snapshots and router leases."""
