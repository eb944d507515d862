"""Tool calls: the cases, asking them, and judging the calls."""
