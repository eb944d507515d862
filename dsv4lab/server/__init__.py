"""Engines, weights, the machine, and the life of a server."""
