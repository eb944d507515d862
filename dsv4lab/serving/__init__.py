"""Engines, and the life of the server that runs one."""
