"""The names that `ensemble.methods` accepts."""

# The keys of `orchestrator.methods.METHODS`, which reads the settings and so cannot be imported.
METHOD_NAMES = (
    *("deep_ensemble", "multiswa", "multiswag", "multiswag_diag", "multiswa_cyclic", "fge"),
    *("sgld", "sghmc", "csgld", "csghmc", "mc_dropout", "multiswa_dropout"),
    *("deep_ensemble_temp", "multiswa_temp", "laplace", "multiswag_temp", "variational"),
)
