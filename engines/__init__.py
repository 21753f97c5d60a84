"""Run an exported model."""
