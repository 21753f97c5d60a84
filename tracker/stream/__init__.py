"""The wire protocol, the service and its clients."""
