"""The compiled kernel modules, one for each instruction set and dtype. setup.py fills this package."""
