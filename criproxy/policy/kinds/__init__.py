"""The model of each kind of policy."""
