"""Plays one scene on a real node with criproxy and on one without. Only the timing may differ."""
