"""What a campaign's state looks like to a person or a program."""
