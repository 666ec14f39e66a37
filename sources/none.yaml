# An empty source. DVC has no optional deps, so an unused source in params.yaml points here.
version: 1
files: {}
