"""The released model in release/: promotion, its record and history, and its model card.

The champion is the model that is released now. The candidate is the one that a run selected.
"""
