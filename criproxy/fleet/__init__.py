"""The Helm chart's pod, which runs the installer on its node."""
