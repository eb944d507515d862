"""Fallbacks that dsv4lab copies into its overlay of vLLM. The workbench never imports them."""
