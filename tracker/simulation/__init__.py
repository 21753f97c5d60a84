"""Simulated patients, breathing and cameras."""
