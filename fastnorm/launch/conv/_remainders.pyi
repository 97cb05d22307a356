missing: int
remainders: int
