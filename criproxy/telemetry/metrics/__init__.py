"""Prometheus metrics, a module for each source. No label takes unbounded values."""
