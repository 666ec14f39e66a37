"""Grid search over a student's hyperparameters, on the stored soft labels.

A combination is one choice of the swept values, a trial is one combination with one seed, and a
stack is a group of trials that train together as one `StackedModel`.
"""
