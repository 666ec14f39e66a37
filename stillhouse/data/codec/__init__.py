"""Building blocks of the formats: record batches, streams, images, labels and size limits."""
