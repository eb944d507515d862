"""What is made of stored runs: the site, comparisons, bundles and widgets."""
