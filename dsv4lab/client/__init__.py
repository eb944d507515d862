"""Questions put to a URL. Nothing here knows about processes or runs."""
