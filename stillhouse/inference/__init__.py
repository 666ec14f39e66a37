"""Running a trained model on new images: `predict` and `evaluate`."""
