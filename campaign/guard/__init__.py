"""Decides from a run's losses whether to warn, to ride a spike out, or to roll back.

`follower.LossFollower` takes an attempt's readings.
`named.NamedLosses` gives each loss in a log its own `watcher.LossGuard`, which asks one module for each kind
of fault: `overflow` (NaN), `collapse` (a fall to zero), `baseline` and `rise` (a jump or a climb), and
`trend` (slow drift). `reward` and `acceptance` say when a rise is no fault.
`reward_collapse` watches the reward itself, and only warns.
Nothing here reads a file or a clock.
"""
