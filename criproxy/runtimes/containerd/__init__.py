"""containerd: its leases, content and task events."""
