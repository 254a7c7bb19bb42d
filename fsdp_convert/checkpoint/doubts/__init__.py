"""What a checkpoint's own files show against its weights, even when every file is sound."""
