"""`campaign doctor`: tries a site with a real campaign of one stage and two jobs, and says what worked.

`stage.py` makes the stage, whose command is `rank.py`. `examine.py` runs it. The `*_checks.py` judge what the
journal and the ranks' reports hold afterwards, and `verdict.py` prints that.
"""
