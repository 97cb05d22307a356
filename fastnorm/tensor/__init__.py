"""The Tensor: copy-on-write storage, and a tape for gradients."""
