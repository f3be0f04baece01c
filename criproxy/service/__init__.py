"""Life under systemd: notifications, the bypass, and installing, upgrading and removing the units."""
