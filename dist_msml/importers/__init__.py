"""From a user's files, or a named benchmark, to shards. `detect.read_source` picks the reader."""
