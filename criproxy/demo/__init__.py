"""`criproxy demo`: the real daemon before the simulated runtime, one scene for each feature."""
