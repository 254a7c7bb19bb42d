"""Where bytes are kept: local files, buckets and the Hub."""
