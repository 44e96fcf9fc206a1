"""Composer and LLM Foundry, which call a step a batch, and print its metrics on the lines below."""

from campaign.frameworks.protocol import Framework, StepLine

# The hint starts with letters that are rare in logs, which keeps the search for it fast.
FRAMEWORK = Framework(step_lines=(StepLine("ch=", r"\[batch=(?P<step>\d+)(?:/(?P<total>\d+))?\]:?$"),))
