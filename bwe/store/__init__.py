"""What lies on disk: bundled models, checkpoints, the cache, and files that are written whole or not at all."""
