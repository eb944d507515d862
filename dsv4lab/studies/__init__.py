"""Experiments over many requests, and what their records show."""
