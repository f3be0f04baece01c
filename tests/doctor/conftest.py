from tests.node.conftest import containerd, node, serve

__all__ = ["containerd", "node", "serve"]
