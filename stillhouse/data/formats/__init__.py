"""One module or package for each dataset format. `registry.Format` is their common interface."""
