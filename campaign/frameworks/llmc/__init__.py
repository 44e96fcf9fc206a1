"""llm.c. Its `main.log` has names of its own; what it prints needs no special reading."""

from campaign.frameworks.protocol import Framework, StepLine

FRAMEWORK = Framework(
    step_lines=(
        StepLine(
            "trl:", r"(?<!\S)s:(?P<step>\d+) trl:(?P<loss>\S+)(?: lr:\S+)?(?: norm:(?P<grad_norm>\S+))?$"
        ),
    )
)
