"""From a `Loss` to an `Objective`: tracing, stabilising, coupled rows, f0 and learnt parameters."""
