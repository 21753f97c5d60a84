"""The service and its domain."""
