"""`definitions` has the workflows, as data that commands enqueue. `steps` has the code, which may call commands."""
