"""The product of rotated bytes, which is ``precision="int8"``."""
