"""Getting a machine and a model ready: environment, download, verification, trees."""
