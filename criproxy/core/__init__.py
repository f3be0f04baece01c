"""Small values and services that every part uses. Imports nothing else of ours."""
