FEATURES: frozenset[str]
HAS_ADDERS: bool
L2_BYTES: int
L3_BYTES: int
