"""Lifecycle under systemd: notifications, the bypass, and the check before a restart."""
