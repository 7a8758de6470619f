"""The worker: it lends a machine to a room, and runs that room's jobs in sandboxes."""
