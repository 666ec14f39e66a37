"""The fetch stage's library: downloads, mirrors and listings of local files, for data/raw."""
