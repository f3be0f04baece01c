"""The optional link to the API server: pod watch, Events, conditions and the policy ConfigMap."""
