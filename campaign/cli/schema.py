"""`campaign schema`: prints the campaign file's JSON Schema."""

from campaign.cli.printing import print_json


def schema() -> None:
    """Print the JSON Schema of a campaign file, for editors."""
    from campaign.spec.schema import json_schema

    print_json(json_schema())
