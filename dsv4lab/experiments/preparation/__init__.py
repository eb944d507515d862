"""The stages around the experiments: the environment, the download, the patches and the report.

Their notebooks call `dsv4lab.server` and `dsv4lab.report`, so only their declarations are here.
"""
