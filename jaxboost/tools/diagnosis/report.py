"""What `check_loss` returns."""

import dataclasses
import textwrap

import numpy as np


@dataclasses.dataclass(frozen=True, repr=False)
class LossReport:
    """Print it to read it.

    Attributes:
        findings: what was seen, by kind: "error", "no minimum", "no gradient", "overflow", "jump",
            "kink", "wrong gradient", "infinite curvature", "flat curvature", "negative curvature",
            "overshoot", "saturation" or "linear rows".
        unsuitable: for each named method that is likely to fail, the reason.
        methods: the named methods that suit the loss.
        f0: the best constant, or None if there is none.
    """

    findings: dict[str, str]
    unsuitable: dict[str, str] = dataclasses.field(default_factory=dict)
    methods: tuple[str, ...] = ()
    f0: np.ndarray | None = None

    def __repr__(self) -> str:
        lines = [] if self.f0 is None else [f"The best constant is f0 = {_numbers(self.f0)}."]
        lines += [f"- {kind}: {text}" for kind, text in self.findings.items()]
        if not self.findings:
            lines.append("The loss is finite, smooth and curved upwards at every score tried.")
        suitable = ", ".join(self.methods) or "none, until that is fixed"
        lines.append(f"Methods that suit it: {suitable}.")
        for reason in dict.fromkeys(self.unsuitable.values()):
            names = " or ".join(name for name, why in self.unsuitable.items() if why == reason)
            lines.append(f"- not {names}: {reason}")
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def _numbers(values: np.ndarray) -> str:
    text = ", ".join(f"{value:.4g}" for value in np.ravel(values))
    return text if np.size(values) == 1 else f"[{text}]"
