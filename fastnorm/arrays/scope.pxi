# A part of lengths.pyx: the algebra of one plan's lengths, and the guards that it records.


@cython.final
cdef class _Caution:
    cdef Scope scope
    cdef bint before

    def __enter__(self):
        self.before, self.scope.is_cautious = self.scope.is_cautious, True

    def __exit__(self, *_):
        self.scope.is_cautious = self.before


@cython.final
cdef class Scope:
    """The atoms of one plan, their values in the call at hand, and the guards."""

    cdef readonly list atoms, hints
    cdef readonly dict guards  # each polynomial is "==", "!=" or ">=" zero
    cdef list nominals
    cdef dict numbers, replaced
    # A replacement must be carried into these: polynomials that are zero but replace no atom, and
    # the result of each division and scaling, by its kind and operands.
    cdef dict zeros, results
    cdef bint is_cautious
    # A model's layers ask the same of the same few lengths, many times. Answers hold until more is learnt.
    cdef dict lengths, answers
    cdef Py_ssize_t lengths_made

    def __init__(self):
        self.atoms, self.hints, self.nominals = [], [], []
        self.guards, self.numbers, self.replaced, self.zeros, self.results = {}, {}, {}, {}, {}
        self.forget()

    def forget(self):
        """Empty the caches, which only save time."""
        self.lengths, self.answers = {}, {}

    def cautious(self):
        """Within it, lengths are equal only if they always are. An optimization then costs no guard."""
        cdef _Caution caution = _Caution.__new__(_Caution)
        caution.scope = self
        return caution

    def symbol(self, kind, place, hint, nominal, may_be_empty=False):
        """Return the length for an input's axis or element. `place` numbers the two."""
        low = int(not may_be_empty) if kind == "axis" else -LONGEST
        terms = self.atom(kind, place, hint, nominal, low, LONGEST)
        if low <= hint <= LONGEST:
            self.guards[">=", frozen(plus(terms, constant(low), -1))] = None
            self.guards[">=", frozen(plus(constant(LONGEST), terms, -1))] = None
            return self.length(terms)
        self.guards["==", frozen(plus(terms, constant(hint), -1))] = None
        return hint

    def at(self, arrays):
        """Return a copy for another call, whose inputs must pass the guards."""
        cdef Scope scope = Scope()
        scope.atoms, scope.nominals = self.atoms.copy(), self.nominals.copy()
        scope.numbers, scope.replaced = self.numbers.copy(), self.replaced.copy()
        scope.zeros, scope.results, scope.guards = self.zeros.copy(), self.results.copy(), self.guards.copy()
        for kind, (a, b), _, _ in self.atoms:
            if kind in ("axis", "element"):
                scope.hints.append(arrays[a].shape[b] if kind == "axis" else arrays[a].item(b))
            elif kind == "quotient":
                scope.hints.append(scope.hint(dict(a)) // (scope.hint(dict(b)) or 1))
            else:
                scope.hints.append(float32_floor(scope.hint(dict(a)), b))
        return scope

    def adopted(self, Length length not None):
        """Return this scope's twin of a length of the scope that it was copied from."""
        return self.length(length.terms)

    def value(self, length):
        return self.hint((<Length>length).terms) if type(length) is Length else length

    cdef dict atom(self, kind, operands, hint, nominal, low, high):
        number = self.numbers.setdefault((kind, operands), len(self.atoms))
        if number == len(self.atoms):
            # A routine refuses numbers past int64, and nested atoms would square these again and again.
            self.atoms.append(Atom(kind, operands, in_int64(low), in_int64(high)))
            self.nominals.append(in_int64(nominal))
            self.hints.append(hint)
        return {(number,): 1}

    cdef bint is_stale(self, dict terms) except -1:
        for product in terms if self.replaced else ():
            for atom in <tuple>product:
                if atom in self.replaced:
                    return True
        return False

    cdef dict simplified(self, dict terms):
        while self.is_stale(terms):
            total = {}
            for product, factor in terms.items():
                term = {(): factor}
                for atom in product:
                    term = times(term, self.replaced.get(atom, {(atom,): 1}))
                total = plus(total, term, 1)
            terms = total
        return terms

    cdef length(self, dict terms):
        terms = self.simplified(terms)
        if is_constant(terms):
            return terms.get((), 0)
        key = frozen(terms)
        cdef Length found = self.lengths.get(key)
        if found is None:
            self.lengths[key] = found = Length.__new__(Length)
            found.scope, found.terms, found.key, found.number = self, terms, key, self.lengths_made
            self.lengths_made += 1
        return found

    cpdef hint(self, dict terms):
        return evaluated(terms, self.hints)

    cdef nominal(self, dict terms):
        return evaluated(self.simplified(terms), self.nominals)

    cdef tuple bounds(self, dict terms):
        low = high = <object>0
        for product, least in terms.items():
            most = least
            for atom in <tuple>product:
                _, _, a, b = self.atoms[atom]
                w, x, y, z = least * a, least * b, most * a, most * b
                least, most = min(w, x, y, z), max(w, x, y, z)
            low, high = low + least, high + most
        return low, high

    cdef bint is_zero(self, dict terms, bint insists) except -1:
        terms = self.simplified(terms)
        if is_constant(terms):
            return not terms
        if self.zeros and equation(terms) in self.zeros:
            return True
        if self.is_cautious and not insists:
            return False
        low, high = self.bounds(terms)
        if not low <= 0 <= high:
            return False
        holds = not self.hint(terms)
        self.guards["==" if holds else "!=", equation(terms)] = None
        if holds:
            self.learn(terms)
        return holds

    cdef learn(self, dict found_zero):
        """Replace an atom by earlier ones where it can, and go on with all that follows from that."""
        waiting = [found_zero]
        self.answers.clear()
        while waiting:
            terms = self.simplified(waiting.pop())
            if is_constant(terms):
                continue
            last = max([atom for product in terms for atom in product])
            factor = terms.get((last,), 0)
            if not abs(factor) == 1 == sum([last in product for product in terms]):
                self.zeros[equation(terms)] = None
                continue
            self.replaced[last] = plus({(last,): 1}, terms, -factor)
            for known in [zero for zero in self.zeros if self.is_stale(dict(zero))]:
                del self.zeros[known]
                waiting.append(dict(known))
            for kind, a, b in list(self.results):
                if self.is_stale(dict(a)) or (kind == "quotient" and self.is_stale(dict(b))):
                    before = self.results.pop((kind, a, b))
                    now = self.quotient(dict(a), dict(b)) if kind == "quotient" else self.scaled(dict(a), b)
                    waiting.append(plus(now, before, -1))

    cdef bint is_negative(self, dict terms) except -1:
        terms = self.simplified(terms)
        low, high = self.bounds(terms)
        if low >= 0 or high < 0:
            return high < 0
        holds = self.hint(terms) < 0
        self.guards[">=", frozen(plus({(): -1}, terms, -1) if holds else terms)] = None
        return holds

    cdef dict product(self, dict a, dict b):
        if (len(a) * len(b) > MOST_TERMS or degree(a) + degree(b) > HIGHEST_DEGREE) and not is_constant(a):
            value = constant(self.hint(b))
            self.is_zero(plus(b, value, -1), True)
            b = value
        return times(a, b)

    cdef dict quotient(self, dict a, dict b):
        a, b = self.simplified(a), self.simplified(b)
        if self.is_zero(b, True):
            raise ZeroDivisionError("a length is divided by zero")
        result = exact_quotient(a, b)
        if result is None:
            result = self.results["quotient", frozen(a), frozen(b)] = self.floor(a, b)
        return result

    cdef dict floor(self, dict a, dict b):
        if not is_constant(b):
            reach = max(map(abs, self.bounds(a)))
            low = 0 if min(self.bounds(a)[0], self.bounds(b)[0]) >= 0 else -reach
            return self.quotient_atom(a, b, low, reach)
        divisor = b[()]
        if divisor < 0:
            a, divisor = plus({}, a, -1), -divisor
        whole = {
            key: factor // divisor for key, factor in a.items()
            if not (key and factor % divisor) and factor // divisor
        }
        rest = plus(a, whole, -divisor)
        if is_constant(rest):
            return whole
        common = math.gcd(divisor, *[factor for key, factor in rest.items() if key])
        rest = {key: factor // common for key, factor in rest.items() if factor // common}
        divisor //= common
        first, *others = [key for key in rest if key]
        inner = self.atoms[first[0]]
        if not others and len(first) == 1 == rest[first] and inner.kind == "quotient":
            # (x // m + k) // n is (x + k m) // (m n), so that all spellings of two halvings agree.
            above, below = map(dict, inner.operands)
            if is_constant(below):
                merged = self.quotient(plus(above, below, rest.get((), 0)), {(): below[()] * divisor})
                return plus(whole, merged, 1)
        low, high = self.bounds(rest)
        return plus(whole, self.quotient_atom(rest, {(): divisor}, low // divisor, high // divisor), 1)

    cdef dict quotient_atom(self, dict a, dict b, low, high):
        hint, nominal = self.hint(a) // self.hint(b), self.nominal(a) // (self.nominal(b) or 1)
        return self.atom("quotient", (frozen(a), frozen(b)), hint, nominal, low, high)

    cdef dict scaled(self, dict terms, scale):
        terms = self.simplified(terms)
        value = float32_floor(self.hint(terms), scale)
        if is_constant(terms):
            return constant(value)
        nominal = float32_floor(in_int64(self.nominal(terms)), scale)
        high = math.ceil(2 * scale * in_int64(self.bounds(terms)[1]))
        result = self.atom("scaled", (frozen(terms), scale), value, nominal, 0, high)
        self.results["scaled", frozen(terms), scale] = result
        return result

    cdef compute(self, Operation operation, dict a, dict b):
        if operation == ADD:
            return self.length(plus(a, b, 1))
        if operation == SUBTRACT:
            return self.length(plus(a, b, -1))
        if operation == MULTIPLY:
            return self.length(self.product(a, b))
        if operation == DIVIDE:
            return self.length(self.quotient(a, b))
        if operation == MODULO:
            return self.length(plus(a, self.product(self.quotient(a, b), b), -1))
        if operation == EQUAL:
            return self.is_zero(plus(a, b, -1), False)
        return self.is_negative(plus(plus(a, b, -1), constant(operation == AT_MOST), -1))
