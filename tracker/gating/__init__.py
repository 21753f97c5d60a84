"""The beam gate."""
