cpdef bint is_tensor(value)
