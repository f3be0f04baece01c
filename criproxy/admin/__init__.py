"""The admin API: its services, their server and their clients."""
