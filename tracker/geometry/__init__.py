"""Grids, frames of reference and sampling."""
