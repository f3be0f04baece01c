"""What each runtime can do beyond the CRI, behind the interface in `base`."""
