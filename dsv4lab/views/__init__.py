"""Figures, tables and the report site."""
