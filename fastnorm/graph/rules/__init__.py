"""The rewrite rules, in passes. Within a pass, the more specific rule comes first."""

from fastnorm.graph.rules import (
    activations,
    heads,
    joins,
    mixing,
    neighbours,
    norms,
    padding,
    products,
    quantized,
    shuffles,
    splitting,
    views,
    weights,
)

# What was written out becomes one operator.
IDIOMS = [*norms.RULES, *weights.RULES, *activations.RULES]
PASSES = [
    quantized.RULES,
    quantized.WRITING_RULES,
    IDIOMS,
    [*weights.RESIDUAL_RULES, *neighbours.SCALE_RULES, *splitting.COLUMN_RULES, *heads.RULES],
    [*padding.RULES, *neighbours.RULES, *products.RULES, *activations.FUSING_RULES, *views.RULES],
    [*mixing.RULES, *shuffles.RULES, *splitting.RULES, *joins.RULES, *heads.LATE_RULES],
    [*neighbours.MERGING_RULES, *mixing.BROADCASTING_RULES, *joins.NORM_RULES],
]
