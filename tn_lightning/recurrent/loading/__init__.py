"""From whole sequences to chunks: which steps stand in which lane, and cutting them out."""
