"""What a checkpoint's own files show against its weights, although every file is sound."""
