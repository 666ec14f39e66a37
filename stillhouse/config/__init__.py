"""params.yaml as typed objects: the schema, its validation, and edits that keep comments."""
