"""Listing and exporting weights, and loading them into a module. Internal; importing it does not import torch."""
