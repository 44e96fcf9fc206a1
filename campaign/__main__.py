"""`python -m campaign`: the same as the `campaign` command."""

from campaign.cli.main import main

main()
