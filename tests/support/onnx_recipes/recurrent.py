"""Recurrent layers."""

from onnx_builder import need

from onnx_recipes.parts import maybe, recipe, some, weight


@recipe(5)
def recurrent(g):
    name, gates, states = g.pick(("LSTM", 4, 2), ("GRU", 3, 1), ("RNN", 1, 1))
    x, direction = some(g, "f", [3], fixed=[2], empty=False), maybe(g, "forward", "reverse", "bidirectional")
    ways, size, dtype = 1 + (direction == "bidirectional"), g.pick(1, 2, 3, 17), x.dtype
    need(max(x.lengths[0]) <= 13)

    def weights(*shape):
        """Larger ones would make the recurrence chaotic."""
        return (
            g.constant(g.random([ways, *shape], dtype) / size, dtype)
            if size > 3
            else weight(g, [ways, *shape], dtype)
        )

    longest = min(x.lengths[0])
    optional = [
        lambda: weights(2 * gates * size),
        lambda: g.input([x.lengths[1]], "int32", lambda shape, _: g.rng.integers(0, longest + 1, shape)),
        *[lambda: g.input([ways, x.lengths[1], size], dtype)] * states,
        *[lambda: weights(3 * size)] * (name == "LSTM"),
    ]
    inputs = [weights(gates * size, columns) for columns in (x.fixed(2), size)]
    inputs += [make() if g.chance() else None for make in optional]
    options = {"hidden_size": size, "direction": direction, "linear_before_reset": maybe(g, 0, 1)}
    g.node(name, x, *inputs, outputs=g.integer(1, 1 + states), **options)
