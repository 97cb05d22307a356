"""The vector vocabulary, the inner loops, the thread team and the buffer pool."""
