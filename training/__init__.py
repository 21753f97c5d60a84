"""All that needs PyTorch: networks, losses, data sets and the trainer."""
