INSTRUCTION_SETS: tuple[str, ...]
L2_BYTES: int
L3_BYTES: int
HAS_ADDERS: bool
WITH_VNNI: tuple[str, ...]
