"""The only package that imports DVC: planning, reproducing a stage, and recovery."""
