"""A proxy between the kubelet and the container runtime.

The public modules are `criproxy.client`, `criproxy.plugin` and `criproxy.testing`. The rest is internal.
"""

__version__ = "0.3.0"
