"""Creating, finding and upgrading a workspace."""
