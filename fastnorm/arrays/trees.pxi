# A part of lengths.pyx: finds and replaces the Lengths within nested containers.


cdef bint holds_objects(tree) except -1:
    return type(tree) is ndarray and tree.dtype.kind == "O"


def map_lengths(function, tree):
    """Apply `function` to each Length within dicts, lists, tuples, slices and arrays of objects."""
    kind = type(tree)
    if kind is Length:
        return function(tree)
    if kind is dict:
        return {key: map_lengths(function, item) for key, item in tree.items()}
    if kind is slice:
        return slice(*map_lengths(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, (tuple, list)):
        mapped = [item if type(item) is int else map_lengths(function, item) for item in tree]
        return tuple(mapped) if kind is tuple else getattr(kind, "_make", kind)(mapped)
    if holds_objects(tree):
        return as_objects(map_lengths(function, tree.ravel().tolist())).reshape(tree.shape)
    return tree


cdef gather_lengths(tree, list found):
    if type(tree) is Length:
        found.append(tree)
    elif isinstance(tree, (tuple, list)):
        for item in tree:
            gather_lengths(item, found)
    elif type(tree) is dict:
        gather_lengths(list(tree.values()), found)
    elif type(tree) is slice:
        gather_lengths((tree.start, tree.stop, tree.step), found)
    elif holds_objects(tree):
        gather_lengths(tree.ravel().tolist(), found)


def lengths_in(tree):
    """Return the Lengths in the order in which `map_lengths` visits them."""
    found = []
    gather_lengths(tree, found)
    return found


cpdef key_of(tree):
    """Return a key that is equal for trees spelt alike. It takes no guard, and tells 1 from 1.0 and True."""
    kind = type(tree)
    if kind is int or kind is str or tree is None:
        return tree
    if kind is Length:
        return kind, (<Length>tree).key
    if kind is dict:
        return kind, tuple(tree), key_of(list(tree.values()))
    if kind is slice:
        return kind, key_of(tree.start), key_of(tree.stop), key_of(tree.step)
    if isinstance(tree, (tuple, list)):
        return kind, tuple([key_of(item) for item in tree])
    if holds_objects(tree):
        return kind, key_of(tree.tolist())
    return kind, tree if kind is bool or isinstance(tree, dtype_class) else repr(tree)


def as_objects(lengths):
    """Return an array of objects. ``np.array`` would ask each length for its value."""
    return np.fromiter(lengths, object, len(lengths))
