"""Fetches images before the kubelet asks for them."""
