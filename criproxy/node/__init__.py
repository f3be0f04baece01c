"""Reading a node: its files, its units, and the kubelet's process and settings."""
