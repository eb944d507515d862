"""Restarting a server through a set of points, each with other settings."""
