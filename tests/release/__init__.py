"""What each release promised. The folder of a release holds what that release wrote, and is never regenerated."""
