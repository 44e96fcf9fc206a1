"""A clock on which waiting takes no time."""

from campaign.base.clock import Clock


class FakeClock(Clock):
    def __init__(self):
        self.seconds = 0.0

    def now(self):
        return 1_800_000_000 + self.seconds

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds

    def wait(self, event, seconds):
        if not event.is_set():
            self.sleep(seconds)
        return event.is_set()
