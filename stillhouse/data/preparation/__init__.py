"""The prepare stage: from the fetched data in data/raw to the prepared dataset and its splits."""
