"""Real libraries, unedited, as they are and under ``fastnorm exec``."""
