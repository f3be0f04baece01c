"""The CRI as we see it: message views, a small client, and who a container or pod is."""
