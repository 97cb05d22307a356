"""The inner loops of resize and pooling."""
