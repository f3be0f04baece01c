"""Logs, metrics, health and the call journal."""
