"""What Python code asks of the operating system. fastnorm._native.platform does the same for native code.

No other module makes a call that only some systems have, so a port changes these two packages alone.
"""
