"""Installing, upgrading and removing the systemd units and the kubelet drop-in."""
