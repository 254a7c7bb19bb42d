"""Every threshold of the statistical checks. `benchmarks/checks.md` gives what each catches, and its false alarms."""

# A file's distance from the base, against the other files' in the same matrices
DISTANCE_RATIO = 1.08  # the least that is refused, as a factor in either direction
CHANCE = 1e-3  # that noise alone gives any of the files such a ratio
MANY_FILES = 64  # from this many, a file must also stand out from the scatter of all files
AGREEING_KINDS = 0.75  # the share of the kinds of matrix, at least two, that must each show half of the difference

# Correlations of sampled values with the base's
UNLIKE = 0.4  # below this, values do not descend from the base's
ALIKE = 0.7  # above this, they do
MATCH_SIGMAS = 4.5  # by which a correlation must exceed chance, which matters for short rows
UNLIKE_SHARE = 0.9  # of a file's sample, for the whole file to be unlike the base
UNLIKE_KINDS = 4  # of matrix in such a file; pruning or a new initialisation can explain fewer

# The number of values that stochastic rounding sent to their further neighbour, against the expected number
ROUNDING_SIGMAS = 6.0
ROUNDING_BIAS = 0.02  # allowed on top, for a tool whose noise is coarser, or that rounded the update first
MERGE_KEPT = 0.9  # a merge that keeps less of its update cannot stand in for the adapter

# Without the base
DISTINCT_VALUES = 8  # with fewer in their sample, two chunks can be equal by design
ZEROED_BLOCK = 4096  # bytes; file systems lose whole blocks of this size or a multiple of it
HIGH_LOSS = 1.5  # times the loss of a uniform guess
LATE_SECONDS = 600  # a pause between two files that any copy or slow rank may take
LATE_BYTES_PER_SECOND = 2e6  # the slowest copy, which adds to that pause
LATE_PAUSES = 4  # times the longest pause before any comparable file
