"""Rendering of a run's results as tables, charts and an HTML page. `evaluation` computes them."""
