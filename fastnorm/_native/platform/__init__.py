"""What native code asks of the operating system and the processor. fastnorm._platform does so for Python."""
