"""The rewrite rules, in passes. Within a pass, the more specific rule comes first."""

from fastnorm.graph.rules import activations, neighbours, norms, products, quantized, views, weights

# What was written out becomes one operator.
IDIOMS = [*norms.RULES, *weights.RULES, *activations.RULES]
PASSES = [
    quantized.RULES,
    quantized.WRITING_RULES,
    IDIOMS,
    [*weights.RESIDUAL_RULES, *neighbours.SCALE_RULES, *neighbours.SPLITTING_RULES],
    [*neighbours.RULES, *products.RULES, *activations.FUSING_RULES, *views.RULES],
    neighbours.MERGING_RULES,
]
