"""A learning rate for each output, on top of any method's rules.

A model has one rate for each round, which is the largest. Each output's share of that goes into its
leaves' values.
"""

import dataclasses

from jax import Array

from jaxboost.core.method import Method, Proposal, Round, Step

RATE_SHARES = "rate_shares"  # the key in `round.settings`
OUTPUT_RATES = "output_rates"  # the key in `history`


def with_output_rates(method: Method) -> Method:
    def step(proposal: Proposal) -> Step:
        round = proposal.round
        taken = method.step(dataclasses.replace(proposal, values=shared(round, proposal.values)))
        rates = round.learning_rate * round.settings[RATE_SHARES]
        return taken._replace(diagnostics={**taken.diagnostics, OUTPUT_RATES: rates})

    return dataclasses.replace(method, step=step)


def shared(round: Round, values: Array) -> Array:
    """Values [outputs, leaves], times each output's share of the round's rate."""
    if RATE_SHARES not in round.settings:
        return values
    return round.settings[RATE_SHARES][round.outputs, None] * values
