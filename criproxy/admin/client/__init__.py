"""The implementation of `criproxy.client`."""
