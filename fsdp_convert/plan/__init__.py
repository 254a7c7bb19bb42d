"""A checkpoint and its skeleton to a `Plan`: each output tensor's file, offset and source."""
